// Register the ops when the library is loaded, and give way to the Python package whichever of the two comes first.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <list>
#include <utility>

#include "autocast.h"
#include "ops.h"

namespace tunedops {
namespace {

using c10::DispatchKey;
using torch::Library;

template <autocast::Policy policy>
void under_autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  policy(stack->data() + stack->size() - op.schema().arguments().size());
  const c10::impl::ExcludeDispatchKeyGuard off(c10::autocast_dispatch_keyset);
  op.callBoxed(stack);
}

class Registry {
 public:
  template <auto kernel, autocast::Policy policy = autocast::none>
  void define(const std::string& schema) {
    const std::string name = schema.substr(0, schema.find('('));
    // Python, or another copy of this library, came first. A second definition would end the process.
    if (c10::Dispatcher::singleton().findSchema({"tuned::" + name, ""})) return;

    std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
    if (name.starts_with('_')) tags.insert(tags.begin(), at::Tag::needs_exact_strides);
    schemas_.def(torch::schema(schema.c_str()), std::as_const(tags));

    Library& kernels = kernels_.emplace_back(Library::FRAGMENT, "tuned", std::nullopt, __FILE__, __LINE__);
    kernels.impl(name.c_str(), torch::dispatch(DispatchKey::CompositeImplicitAutograd, kernel));
    for (const auto key :
         {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA, DispatchKey::AutocastXPU, DispatchKey::AutocastMPS}) {
      kernels.impl(name.c_str(),
                   torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<under_autocast<policy>>()));
    }
    // Python calls this before it registers its own kernels. The schema stays, and with it every handle to the op.
    handovers_.def(("release_" + name + "() -> ()").c_str(), [&kernels] { kernels.reset(); });
  }

 private:
  Library schemas_{Library::FRAGMENT, "tuned", std::nullopt, __FILE__, __LINE__};
  // A handover must not own these: it is destroyed under the dispatcher's lock, which their destructors take too.
  std::list<Library> kernels_;
  Library handovers_{Library::FRAGMENT, "tuned_stub", std::nullopt, __FILE__, __LINE__};
};

// In Python this adds a record to `trace()`.
void report_fallback(const Tensor&, std::string_view, std::string_view) {}

Registry define_all() {
  Registry ops;

  ops.define<flash_attn, autocast::flash_attn>(
      "flash_attn(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0,"
      " bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor");
  ops.define<flash_attn_infer>(
      "_flash_attn_infer(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float? scale,"
      " bool enable_gqa) -> Tensor");
  ops.define<flash_attn_with_lse>(
      "_flash_attn_with_lse(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? slopes, Tensor? sink,"
      " Tensor? seed, Tensor? query_starts, Tensor? key_starts, float? scale, bool bottom_right, SymInt left,"
      " SymInt right, float softcap, float dropout_p, SymInt longest_query, SymInt longest_key, bool deterministic)"
      " -> (Tensor, Tensor)");

  ops.define<block_sparse_attn, autocast::flash_attn>(
      "block_sparse_attn(Tensor query, Tensor key, Tensor value, Tensor block_mask, *, int block_size=128,"
      " float? scale=None) -> Tensor");
  ops.define<block_sparse_attn>(
      "_block_sparse_attn_infer(Tensor query, Tensor key, Tensor value, Tensor block_mask, int block_size,"
      " float? scale) -> Tensor");

  ops.define<matmul, autocast::matmul>("matmul(Tensor a, Tensor b) -> Tensor");
  ops.define<matmul>("_matmul_infer(Tensor a, Tensor b) -> Tensor");

  ops.define<linear, autocast::linear>(
      "linear(Tensor input, Tensor weight, Tensor? bias=None, *, str? activation=None, Tensor? gate=None,"
      " Tensor? residual=None) -> Tensor");
  ops.define<linear>(
      "_linear_infer(Tensor input, Tensor weight, Tensor? bias, str? activation, Tensor? gate, Tensor? residual)"
      " -> Tensor");
  ops.define<linear_train>(
      "_linear_train(Tensor input, Tensor weight, Tensor? bias, str? activation, Tensor? gate, Tensor? residual)"
      " -> (Tensor, Tensor)");

  ops.define<scaled_linear, autocast::scaled_linear>(
      "scaled_linear(Tensor input, Tensor weight, Tensor weight_scale, Tensor? bias=None, *, str? activation=None,"
      " Tensor? gate=None, Tensor? residual=None) -> Tensor");
  ops.define<scaled_linear>(
      "_scaled_linear_infer(Tensor input, Tensor weight, Tensor weight_scale, Tensor? bias, str? activation,"
      " Tensor? gate, Tensor? residual) -> Tensor");
  ops.define<quantize>(
      "_quantize(Tensor input, str precision, str? norm, Tensor? weight, Tensor? bias, float eps, Tensor? scale,"
      " Tensor? shift) -> (Tensor, Tensor)");
  ops.define<scaled_product>(
      "_scaled_product(Tensor input, Tensor input_scale, Tensor weight, Tensor weight_scale, Tensor? bias,"
      " str? activation, Tensor? gate, Tensor? residual, str dtype, bool fast_accum) -> Tensor[]");

  ops.define<add>("add(Tensor input, Tensor other, *, Scalar alpha=1) -> Tensor");
  ops.define<add>("_add_infer(Tensor input, Tensor other, Scalar alpha) -> Tensor");

  ops.define<gated_residual, autocast::gated_residual>(
      "gated_residual(Tensor residual, Tensor input, Tensor gate) -> Tensor");
  ops.define<gated_residual>("_gated_residual_infer(Tensor residual, Tensor input, Tensor gate) -> Tensor");

  ops.define<gated_activation, autocast::gated_activation>(
      "gated_activation(Tensor value, Tensor gate, str activation) -> Tensor");
  ops.define<gated_activation>("_gated_activation_infer(Tensor value, Tensor gate, str activation) -> Tensor");

  ops.define<rms_norm, autocast::rms_norm>("rms_norm(Tensor input, Tensor? weight=None, float eps=1e-06) -> Tensor");
  ops.define<rms_norm>("_rms_norm_infer(Tensor input, Tensor? weight, float eps) -> Tensor");

  ops.define<layer_norm, autocast::layer_norm>(
      "layer_norm(Tensor input, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, Tensor? scale=None,"
      " Tensor? shift=None) -> Tensor");
  ops.define<layer_norm>(
      "_layer_norm_infer(Tensor input, Tensor? weight, Tensor? bias, float eps, Tensor? scale, Tensor? shift)"
      " -> Tensor");

  ops.define<rope, autocast::rope>(
      "rope(Tensor input, Tensor cos, Tensor sin, *, bool interleaved=True, Tensor? norm_weight=None,"
      " float eps=1e-06) -> Tensor");
  ops.define<rope>(
      "_rope_infer(Tensor input, Tensor cos, Tensor sin, bool interleaved, Tensor? norm_weight, float eps) -> Tensor");

  ops.define<group_norm, autocast::group_norm>(
      "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *,"
      " str? activation=None) -> Tensor");
  ops.define<group_norm>(
      "_group_norm_infer(Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, str? activation)"
      " -> Tensor");

  ops.define<report_fallback>("_report_fallback(Tensor anchor, str op, str reason) -> ()");
  return ops;
}

const Registry registry = define_all();

}  // namespace
}  // namespace tunedops
