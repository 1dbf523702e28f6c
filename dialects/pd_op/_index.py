"""The ops of each family. Written by `python scripts/op_index.py`."""

FAMILIES = {
    "collectives": """
        all_gather all_reduce all_to_all broadcast recv_v2 reduce_scatter send_v2
    """,
    "depend": """
        depend
    """,
    "detection.anchors": """
        box_coder prior_box
    """,
    "detection.proposals": """
        distribute_fpn_proposals generate_proposals
    """,
    "detection.roi_align": """
        roi_align roi_align_grad
    """,
    "detection.roi_pooling": """
        psroi_pool psroi_pool_grad roi_pool roi_pool_grad
    """,
    "detection.suppression": """
        matrix_nms multiclass_nms3 nms
    """,
    "detection.yolo": """
        yolo_box yolo_loss yolo_loss_grad
    """,
    "fused.activations": """
        fused_bias_act fused_softmax_mask fused_softmax_mask_grad fused_softmax_mask_upper_triangle
        fused_softmax_mask_upper_triangle_grad
    """,
    "fused.batch_norm": """
        fused_batch_norm_act fused_batch_norm_act_grad fused_bn_add_activation fused_bn_add_activation_grad
        fused_dconv_drelu_dbn fused_scale_bias_add_relu fused_scale_bias_relu_conv_bn
    """,
    "fused.elementwise": """
        fused_elemwise_add_activation fused_elemwise_add_activation_grad
    """,
    "fused.flash_attention": """
        flash_attn flash_attn_grad
    """,
    "fused.inference": """
        fc fused_conv2d_add_act fusion_transpose_flatten_concat gemm_epilogue
    """,
    "fused.inference_norms": """
        add_group_norm_silu fused_embedding_eltwise_layernorm fused_fc_elementwise_layernorm multihead_matmul
        skip_layernorm
    """,
    "fused.linear": """
        fused_gemm_epilogue fused_gemm_epilogue_grad
    """,
    "fused.optimizer": """
        coalesce_tensor fused_adam merged_adam merged_momentum
    """,
    "fused.residual_norms": """
        fast_ln fast_ln_grad fast_rms_norm fast_rms_norm_grad fused_bias_dropout_residual_layer_norm
        fused_bias_dropout_residual_layer_norm_grad fused_bias_residual_layernorm fused_rms_norm_quant
        fused_rms_norm_quant_grad
    """,
    "fused.transformer": """
        fused_attention fused_attention_grad fused_dot_product_attention fused_dot_product_attention_grad
        fused_feedforward fused_feedforward_grad
    """,
    "linalg.decompositions": """
        eig eig_grad eigh eigh_grad eigvals eigvalsh eigvalsh_grad qr qr_grad svd svd_grad svdvals svdvals_grad
    """,
    "linalg.elimination": """
        lu lu_grad lu_solve lu_solve_grad lu_unpack lu_unpack_grad
    """,
    "linalg.least_squares": """
        lstsq matrix_rank matrix_rank_atol_rtol matrix_rank_tol
    """,
    "linalg.matmul": """
        bmm bmm_grad einsum einsum_grad fused_linear_param_grad_add linear_v2 linear_v2_grad matmul matmul_grad
    """,
    "linalg.matrices": """
        cholesky cholesky_grad cholesky_solve cholesky_solve_grad det det_grad inverse inverse_grad matrix_power
        matrix_power_grad slogdet slogdet_grad slogdet_v2 slogdet_v2_grad solve solve_grad triangular_solve
        triangular_solve_grad
    """,
    "linalg.products": """
        addmm addmm_grad baddbmm baddbmm_grad bilinear bilinear_grad clip_by_norm cross cross_grad dist dist_grad dot
        dot_grad kron kron_grad multi_dot multi_dot_grad mv mv_grad renorm renorm_grad spectral_norm
        spectral_norm_grad
    """,
    "math.binary": """
        add add_grad add_n bitwise_and bitwise_or bitwise_xor divide divide_grad elementwise_pow elementwise_pow_grad
        equal floor_divide fmax fmax_grad fmin fmin_grad greater_equal greater_than heaviside heaviside_grad
        less_equal less_than logical_and logical_or logical_xor maximum maximum_grad minimum minimum_grad multiply
        multiply_grad not_equal remainder remainder_grad subtract subtract_grad trunc_divide where where_grad
    """,
    "math.magnitudes": """
        frobenius_norm frobenius_norm_grad logsumexp logsumexp_grad norm norm_grad p_norm p_norm_grad
    """,
    "math.pointwise": """
        allclose atan2 atan2_grad bitwise_left_shift bitwise_right_shift copysign copysign_grad equal_all isclose
        isfinite isinf isnan lerp lerp_grad nextafter prelu prelu_grad
    """,
    "math.reduction": """
        all amax amax_grad amin amin_grad any cumsum cumsum_grad max max_grad mean mean_all mean_all_grad mean_grad
        min min_grad prod prod_grad squared_l2_norm squared_l2_norm_grad sum sum_grad topk topk_grad
    """,
    "math.spectral": """
        angle angle_grad as_complex as_real complex complex_grad fft_c2c fft_c2c_grad fft_c2r fft_c2r_grad fft_r2c
        fft_r2c_grad imag imag_grad real real_grad
    """,
    "math.statistics": """
        accuracy bincount cumprod cumprod_grad histogram kthvalue kthvalue_grad logcumsumexp logcumsumexp_grad median
        median_grad mode mode_grad nanmedian nanmedian_grad segment_pool segment_pool_grad unique_consecutive
    """,
    "math.transcendental": """
        gammaincc gammaincc_grad gammaln gammaln_grad i0 i0_grad i0e i0e_grad i1 i1_grad i1e i1e_grad polygamma
        polygamma_grad
    """,
    "math.unary": """
        abs abs_grad acos acos_grad acosh acosh_grad asin asin_grad asinh asinh_grad assign atan atan_grad atanh
        atanh_grad bitwise_not cast ceil ceil_grad clip clip_grad conj cos cos_grad cosh cosh_grad digamma
        digamma_grad erf erf_grad erfinv erfinv_grad exp exp_grad expm1 expm1_grad floor floor_grad lgamma lgamma_grad
        log log10 log10_grad log1p log1p_grad log2 log2_grad log_grad logical_not logit logit_grad pow pow_grad
        reciprocal reciprocal_grad round round_grad rsqrt rsqrt_grad scale sign sin sin_grad sinh sinh_grad sqrt
        sqrt_grad square square_grad tan tan_grad tanh tanh_grad trunc trunc_grad
    """,
    "nn.activation": """
        celu celu_grad elu elu_grad gelu gelu_grad hardshrink hardshrink_grad hardsigmoid hardsigmoid_grad hardswish
        hardswish_grad hardtanh hardtanh_grad leaky_relu leaky_relu_grad log_softmax log_softmax_grad logsigmoid
        logsigmoid_grad mish mish_grad relu relu6 relu6_grad relu_grad selu selu_grad sigmoid sigmoid_grad silu
        silu_grad softmax softmax_grad softplus softplus_grad softshrink softshrink_grad softsign softsign_grad stanh
        stanh_grad swiglu swiglu_grad swish swish_grad tanh_shrink tanh_shrink_grad thresholded_relu
        thresholded_relu_grad
    """,
    "nn.alignment": """
        warpctc warpctc_grad warprnnt warprnnt_grad
    """,
    "nn.class_losses": """
        c_softmax_with_cross_entropy c_softmax_with_cross_entropy_grad c_softmax_with_multi_label_cross_entropy
        c_softmax_with_multi_label_cross_entropy_grad label_smooth label_smooth_grad
    """,
    "nn.criteria": """
        hsigmoid_loss hsigmoid_loss_grad huber_loss huber_loss_grad identity_loss identity_loss_grad kldiv_loss
        kldiv_loss_grad log_loss log_loss_grad nll_loss nll_loss_grad sigmoid_cross_entropy_with_logits
        sigmoid_cross_entropy_with_logits_grad
    """,
    "nn.embedding": """
        c_embedding c_embedding_grad embedding embedding_grad
    """,
    "nn.experts": """
        moe_combine moe_combine_grad moe_gate_dispatch moe_gate_dispatch_grad
    """,
    "nn.group_normalization": """
        fused_rms_norm_ext fused_rms_norm_ext_grad group_norm group_norm_grad instance_norm instance_norm_grad
        rms_norm rms_norm_grad
    """,
    "nn.loss": """
        bce_loss bce_loss_grad cross_entropy_with_softmax cross_entropy_with_softmax_grad
    """,
    "nn.normalization": """
        batch_norm batch_norm_grad layer_norm layer_norm_grad
    """,
    "nn.recurrent": """
        rnn rnn_grad
    """,
    "nn.rotary": """
        fused_rotary_position_embedding fused_rotary_position_embedding_grad
    """,
    "optim.adaptive": """
        adadelta adagrad adamax asgd lamb nadam radam rmsprop rprop
    """,
    "optim.optimizers": """
        adam adamw momentum sgd
    """,
    "optim.precision": """
        check_finite_and_unscale dequantize_linear quantize_linear update_loss_scaling
    """,
    "random.distributions": """
        binomial class_center_sample dirichlet exponential gumbel_softmax gumbel_softmax_grad multinomial randint
        random random_grad randperm rrelu rrelu_grad standard_gamma truncated_gaussian_random
    """,
    "random.draws": """
        bernoulli dropout dropout_grad fused_dropout_add fused_dropout_add_grad gaussian poisson poisson_grad uniform
    """,
    "tensor.arranging": """
        broadcast_tensors broadcast_tensors_grad diag diag_embed diag_grad diagonal diagonal_grad flip frame
        frame_grad meshgrid meshgrid_grad overlap_add overlap_add_grad reduce_as reduce_as_grad trace trace_grad
        unstack unstack_grad
    """,
    "tensor.assignment": """
        fill_diagonal_tensor fill_diagonal_tensor_grad increment index_add index_add_grad masked_fill masked_fill_grad
        set_value set_value_grad set_value_with_tensor set_value_with_tensor_grad
    """,
    "tensor.creation": """
        arange assign_value fill fill_grad full full_int_array full_like full_with_tensor one_hot range_v2 shape
        shape64
    """,
    "tensor.gathering": """
        gather gather_grad gather_nd gather_nd_grad index_select index_select_grad take_along_axis
        take_along_axis_grad
    """,
    "tensor.grids": """
        empty empty_like eye full_batch_size_like is_empty linspace logspace numel tril_indices triu_indices
    """,
    "tensor.joining": """
        concat concat_grad slice slice_grad split split_with_num stack stack_grad tril tril_grad triu triu_grad unbind
    """,
    "tensor.ranking": """
        argmax argmin argsort argsort_grad cummax cummax_grad cummin cummin_grad nonzero unique
    """,
    "tensor.reshaping": """
        expand expand_as expand_as_grad expand_grad flatten flatten_grad reshape reshape_grad squeeze squeeze_grad
        tile tile_grad transpose transpose_grad unsqueeze unsqueeze_grad
    """,
    "tensor.scattering": """
        index_put index_put_grad put_along_axis put_along_axis_grad scatter scatter_grad scatter_nd_add
        scatter_nd_add_grad
    """,
    "tensor.selection": """
        crop crop_grad embedding_with_scaled_gradient embedding_with_scaled_gradient_grad gather_tree index_sample
        index_sample_grad masked_select masked_select_grad multiplex multiplex_grad repeat_interleave
        repeat_interleave_grad repeat_interleave_with_tensor_index repeat_interleave_with_tensor_index_grad
        searchsorted sequence_mask shard_index
    """,
    "tensor.shifting": """
        pad pad_grad roll roll_grad strided_slice strided_slice_grad
    """,
    "variables": """
        data fetch parameter write_back
    """,
    "vision.convolution": """
        conv2d conv2d_grad conv3d conv3d_grad depthwise_conv2d depthwise_conv2d_grad
    """,
    "vision.deformable_convolution": """
        deformable_conv deformable_conv_grad
    """,
    "vision.image_layout": """
        channel_shuffle channel_shuffle_grad fold fold_grad maxout maxout_grad pad3d pad3d_grad pixel_shuffle
        pixel_shuffle_grad pixel_unshuffle pixel_unshuffle_grad temporal_shift temporal_shift_grad unfold unfold_grad
    """,
    "vision.indexed_pooling": """
        fractional_max_pool2d fractional_max_pool2d_grad fractional_max_pool3d fractional_max_pool3d_grad
        max_pool2d_with_index max_pool2d_with_index_grad max_pool3d_with_index max_pool3d_with_index_grad unpool
        unpool3d unpool3d_grad unpool_grad
    """,
    "vision.interpolation": """
        bicubic_interp bicubic_interp_grad bilinear_interp bilinear_interp_grad interp_antialias interp_antialias_grad
        linear_interp linear_interp_grad nearest_interp nearest_interp_grad trilinear_interp trilinear_interp_grad
    """,
    "vision.pooling": """
        lp_pool2d lp_pool2d_grad pool2d pool2d_grad pool3d pool3d_grad
    """,
    "vision.transposed_convolution": """
        conv2d_transpose conv2d_transpose_grad
    """,
    "vision.transposed_variants": """
        conv3d_transpose conv3d_transpose_grad depthwise_conv2d_transpose depthwise_conv2d_transpose_grad
    """,
    "vision.warping": """
        affine_grid affine_grid_grad grid_sample grid_sample_grad
    """,
}
