// The few OpenCL 1.2 functions that a queue needs, declared here so that no headers need be installed.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)
namespace custom {

using cl_queue = struct OpaqueQueue*;
using cl_mem = struct OpaqueBuffer*;
using cl_kernel = struct OpaqueKernel*;
using cl_event = struct OpaqueEvent*;

constexpr uint32_t kEventStatus = 0x11D3, kKernelName = 0x1190, kBufferSize = 0x1102;
constexpr uint32_t kHostPointer = 0x1103, kUsesSvmPointer = 0x1109;  // the second is of OpenCL 2.0
constexpr uint32_t kQueuedAt = 0x1280, kStartedAt = 0x1282, kEndedAt = 0x1283;

// What a wait gives for a command whose status is negative.
constexpr int32_t kEndedAbnormally = -14;

// Each function's name, less "cl", and its parameters.
#define FOR_EACH_OPENCL_FUNCTION(X)                                                                                \
  X(SetKernelArg, cl_kernel, uint32_t, size_t, const void*)                                                        \
  X(EnqueueNDRangeKernel, cl_queue, cl_kernel, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t,    \
    const cl_event*, cl_event*)                                                                                    \
  X(EnqueueReadBuffer, cl_queue, cl_mem, uint32_t, size_t, size_t, void*, uint32_t, const cl_event*, cl_event*)    \
  X(EnqueueWriteBuffer, cl_queue, cl_mem, uint32_t, size_t, size_t, const void*, uint32_t, const cl_event*,        \
    cl_event*)                                                                                                     \
  X(Flush, cl_queue)                                                                                               \
  X(Finish, cl_queue)                                                                                              \
  X(GetEventInfo, cl_event, uint32_t, size_t, void*, size_t*)                                                      \
  X(GetEventProfilingInfo, cl_event, uint32_t, size_t, void*, size_t*)                                             \
  X(GetKernelInfo, cl_kernel, uint32_t, size_t, void*, size_t*)                                                    \
  X(GetMemObjectInfo, cl_mem, uint32_t, size_t, void*, size_t*)                                                    \
  X(RetainEvent, cl_event)                                                                                         \
  X(ReleaseEvent, cl_event)                                                                                        \
  X(RetainMemObject, cl_mem)                                                                                       \
  X(ReleaseMemObject, cl_mem)                                                                                      \
  X(WaitForEvents, uint32_t, const cl_event*)

// native.py fills this in from the loader that PyOpenCL uses.
struct OpenCL {
#define FUNCTION_POINTER(name, ...) int32_t (*name)(__VA_ARGS__);
  FOR_EACH_OPENCL_FUNCTION(FUNCTION_POINTER)
};

extern "C" OpenCL custom_opencl;
inline OpenCL& cl = custom_opencl;

// An OpenCL status code. Python turns it into an exception.
struct Failure {
  int32_t code;
};

inline void check(int32_t code) {
  if (code) throw Failure{code};
}

}  // namespace custom
#pragma GCC visibility pop
