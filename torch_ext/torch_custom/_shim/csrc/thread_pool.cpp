// Lends PyTorch's intra-op threads to the backend. See Note [Kernels on the host's threads].
#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include "host_threads.h"

namespace shim {
namespace {

// `at::parallel_for` is a template, which would bring in our compiler's OpenMP and so perhaps a second pool.
constexpr custom::ThreadPool kIntraOpThreads{
    [] { return at::in_parallel_region() ? int64_t{1} : int64_t{at::get_num_threads()}; },
    [](int64_t count, ParallelFunc work, void* context) { torch_parallel_for(0, count, 1, work, context); },
};

const bool lends_threads = (custom::thread_pool = &kIntraOpThreads);

}  // namespace
}  // namespace shim
