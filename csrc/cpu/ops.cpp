// Registers the kernels in ops/ with torch. The schemas and the wording of errors are in Python.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#define METALQ_WITH_TORCH

#include "generated/ops.h"
#include "../common/program.h"
#include "tensors.h"

namespace metalq {
namespace {

void register_kernels() {
  static auto cpu = MAKE_TORCH_LIBRARY_IMPL(metalq, CPU);
  static auto autograd = MAKE_TORCH_LIBRARY_IMPL(metalq, AutogradCPU);
  for (const auto& [op, make] : pending_kernels()) {
    cpu.impl(op, make());
    autograd.impl(op, torch::CppFunction::makeFromBoxedFunction<autograd_if_needed>());
  }
  static torch::Library programs(torch::Library::DEF, "_metalq_cpu", std::nullopt, "", 0);
  define_program_ops(programs);
}

}  // namespace

// Loading the library registers nothing, so no thread can reach a kernel before its codebook is
// set. Returns null, or what went wrong. It is not called again once it has succeeded.
extern "C" __attribute__((visibility("default"))) const char* metalq_start_cpu_kernels(
    const Codebook* codebooks, int64_t count) {
  static std::string problem;
  try {
    const FormatKernels* refused = set_codebooks(codebooks, count);
    if (!refused) {
      register_kernels();
      return nullptr;
    }
    problem = "the codebook of " + std::string(refused->name) + " is missing or does not fit it";
  } catch (const std::exception& error) {
    problem = error.what();
  }
  return problem.c_str();
}

}  // namespace metalq
