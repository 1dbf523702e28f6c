"""Small files, written by hand in the forms that users have."""

import json
import struct


def safetensors(tensors):
    header, offset = {"__metadata__": {"format": "np"}}, 0
    for name, x in tensors.items():
        dtype = {"float32": "F32", "bfloat16": "BF16", "int64": "I64", "float8_e5m2": "F8_E5M2"}[x.dtype.name]
        header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [offset, offset := offset + x.nbytes]}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(x.tobytes() for x in tensors.values())


def printed(first="[0,-1]", mesh="mesh_shape:[2,3],process_ids:[0,1,2,3,4,5]", last="dist_op.reshard", more=""):
    x = f"pd_dist.tensor<4x6xf32, mesh_shape:[2,3],process_ids:[0,1,2,3,4,5],dims_mappings:{first}, placements:[]>"
    y = f"pd_dist.tensor<4x6xf32, {mesh},dims_mappings:[-1,0], partial(1,SUM), placements:[Shard(dim=1)]>"
    notes = "op_dist_attr:{mesh:{shape:[2,3]},result(0):{dims_mappings:[0,-1]},chunk_id:-1}"
    return f"""{{
    (%0) = "pd_op.data" () {{dtype:float32,name:"x",{notes},shape:[4,6]}} : () -> {x}
    (%1) = "{last}" (%0) {{{more}{notes}}} : ({x}) -> {y}
    (%2) = "pd_op.fetch" (%1) {{col:0,name:"y"}} : ({y}) -> {y}
}}"""
