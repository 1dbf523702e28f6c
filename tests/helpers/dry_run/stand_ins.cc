// Kernels for the CPU that stand in for those of a GPU. They size their results, and compute nothing.

#include <string>
#include <typeindex>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace {

constexpr auto kCpu = phi::Backend::CPU;
constexpr auto kAnyLayout = phi::DataLayout::ALL_LAYOUT;

// Results are zeros. With `echoes`, they repeat the bytes of the first operand, as if all ranks held the same.
struct StandIn {
  phi::DataType dtype;
  bool echoes;

  void operator()(phi::KernelContext* context) const {
    for (size_t index = 0; index < context->OutputsSize(); ++index) {
      auto* result = dynamic_cast<phi::DenseTensor*>(context->MutableOutputAt(index));
      if (result != nullptr) Write(context, result);
    }
  }

  void Write(phi::KernelContext* context, phi::DenseTensor* result) const {
    if (result->numel() < 0) result->Resize({0});
    const auto type = result->dtype() == phi::DataType::UNDEFINED ? dtype : result->dtype();
    const size_t bytes = result->numel() * phi::SizeOf(type);
    std::string pattern(1, '\0');
    if (echoes && bytes > 0) {
      const auto& operand = context->InputAt<phi::DenseTensor>(0);
      pattern.assign(static_cast<const char*>(operand.data()), operand.numel() * phi::SizeOf(operand.dtype()));
    }
    auto* memory = static_cast<char*>(context->GetDeviceContext<phi::DeviceContext>().Alloc(result, type));
    for (size_t offset = 0; offset < bytes; ++offset) memory[offset] = pattern[offset % pattern.size()];
  }
};

phi::KernelKeyMap& FamilyOf(const char* name) { return phi::KernelFactory::Instance().kernels()[name]; }

// Paddle tells its two kinds of kernel apart by whether the second pointer is null.
phi::Kernel KernelOf(StandIn stand_in) { return phi::Kernel(stand_in, &phi::KernelFactory::Instance()); }

}  // namespace

extern "C" void remove_kernels(const char* name) { FamilyOf(name).clear(); }

extern "C" void add_stand_in(const char* name, phi::DataType dtype, int operands, int results, bool echoes) {
  phi::Kernel kernel = KernelOf({dtype, echoes});
  const std::type_index dense = typeid(phi::DenseTensor);
  for (int i = 0; i < operands; ++i) kernel.mutable_args_def()->AppendInput(kCpu, kAnyLayout, dtype, dense);
  for (int i = 0; i < results; ++i) kernel.mutable_args_def()->AppendOutput(kCpu, kAnyLayout, dtype, dense);
  FamilyOf(name).insert({{kCpu, kAnyLayout, dtype}, kernel});
}

// send_v2 and recv_v2 are of the older kind, whose context is not phi's.
extern "C" void add_idle(const char* name, phi::DataType dtype) {
  FamilyOf(name).insert({{kCpu, kAnyLayout, dtype}, phi::Kernel([](phi::KernelContext*) {}, nullptr)});
}

// A GPU has 16-bit kernels for nearly every op that has one for float32.
extern "C" void add_narrow(const char* name, phi::DataType dtype) {
  auto& family = FamilyOf(name);
  const auto single = family.find({kCpu, kAnyLayout, phi::DataType::FLOAT32});
  if (single == family.end()) return;
  phi::Kernel kernel = KernelOf({dtype, false});
  *kernel.mutable_args_def() = single->second.args_def();
  const auto narrow = [dtype](auto& arguments) {
    for (auto& argument : arguments) {
      if (argument.dtype == phi::DataType::FLOAT32) argument.dtype = dtype;
    }
  };
  narrow(kernel.mutable_args_def()->input_defs());
  narrow(kernel.mutable_args_def()->output_defs());
  family.insert({{kCpu, kAnyLayout, dtype}, kernel});
}
