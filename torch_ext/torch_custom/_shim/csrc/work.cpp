// The handle of a collective. Those that Python can make lack a timed wait and a source rank.
#include <ATen/ScalarOps.h>
#include <c10/util/Exception.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>

#include "shim.h"

namespace shim {
namespace {

class Work final : public c10d::Work {
 public:
  Work(std::vector<at::Tensor> results, std::chrono::milliseconds default_timeout)
      : results_(std::move(results)), default_timeout_(default_timeout) {}

  // As with Gloo's sends and receives, the default time-out runs from here, and fails the work.
  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout == kNoTimeout && default_timeout_ != kNoTimeout && !completes_within(default_timeout_)) {
      complete(-1, c10::str("Timed out waiting ", default_timeout_.count(), "ms for the other rank."));
    }
    return c10d::Work::wait(timeout);
  }

  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

  int sourceRank() const override {
    std::lock_guard lock(mutex_);
    return source_;
  }

  // The future's callbacks run last, so they may wait for this handle.
  void complete(int source, const std::optional<std::string>& error) {
    {
      std::lock_guard lock(mutex_);
      if (std::exchange(has_outcome_, true)) return;
      source_ = source;
    }
    if (error) {
      const auto exception = std::make_exception_ptr(std::runtime_error(*error));
      finish(exception);
      future_->setError(exception);
    } else {
      finish();
      future_->markCompleted(results_);
    }
  }

 private:
  bool completes_within(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    return cv_.wait_for(lock, timeout, [this] { return completed_; });
  }

  const std::vector<at::Tensor> results_;
  const std::chrono::milliseconds default_timeout_;
  const c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  int source_ = -1;
  bool has_outcome_ = false;  // a time-out and the transfer's end can race
};

TORCH_LIBRARY_FRAGMENT(_torch_custom, library) {
  library.def("new_work", [](std::vector<at::Tensor> results, int64_t timeout_ms) -> c10::intrusive_ptr<c10d::Work> {
    return c10::make_intrusive<Work>(std::move(results), std::chrono::milliseconds(timeout_ms));
  });
  // Python cannot unbox a ReduceOp.
  library.def("premul_factor", [](const c10::intrusive_ptr<c10d::ReduceOp>& op) {
    TORCH_CHECK(op->supplement_, "ReduceOp.PREMUL_SUM needs a factor.");
    const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op->supplement_);
    return factor.tensor_factor.defined() ? factor.tensor_factor
                                          : c10::scalar_to_tensor(factor.double_factor);
  });
  library.def("complete_work",
              [](const c10::intrusive_ptr<c10d::Work>& work, int64_t source, std::optional<std::string> error) {
                dynamic_cast<Work&>(*work).complete(static_cast<int>(source), error);
              });
}

}  // namespace
}  // namespace shim
