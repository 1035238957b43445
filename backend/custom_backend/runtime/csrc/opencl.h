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
constexpr uint32_t kQueuedAt = 0x1280, kStartedAt = 0x1282, kEndedAt = 0x1283;

// What a wait gives for a command whose status is negative.
constexpr int32_t kEndedAbnormally = -14;

// native.py fills this in, in this order, from the loader that PyOpenCL uses.
struct OpenCL {
  int32_t (*SetKernelArg)(cl_kernel, uint32_t, size_t, const void*);
  int32_t (*EnqueueNDRangeKernel)(cl_queue, cl_kernel, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t,
                                  const cl_event*, cl_event*);
  int32_t (*EnqueueReadBuffer)(cl_queue, cl_mem, uint32_t, size_t, size_t, void*, uint32_t, const cl_event*, cl_event*);
  int32_t (*EnqueueWriteBuffer)(cl_queue, cl_mem, uint32_t, size_t, size_t, const void*, uint32_t, const cl_event*,
                                cl_event*);
  int32_t (*Flush)(cl_queue);
  int32_t (*Finish)(cl_queue);
  int32_t (*GetEventInfo)(cl_event, uint32_t, size_t, void*, size_t*);
  int32_t (*GetEventProfilingInfo)(cl_event, uint32_t, size_t, void*, size_t*);
  int32_t (*GetKernelInfo)(cl_kernel, uint32_t, size_t, void*, size_t*);
  int32_t (*GetMemObjectInfo)(cl_mem, uint32_t, size_t, void*, size_t*);
  int32_t (*RetainEvent)(cl_event);
  int32_t (*ReleaseEvent)(cl_event);
  int32_t (*RetainMemObject)(cl_mem);
  int32_t (*ReleaseMemObject)(cl_mem);
  int32_t (*WaitForEvents)(uint32_t, const cl_event*);
};

extern "C" OpenCL custom_opencl;
inline OpenCL& cl = custom_opencl;

// An OpenCL status code. Python words the exception.
struct Failure {
  int32_t code;
};

inline void check(int32_t code) {
  if (code) throw Failure{code};
}

}  // namespace custom
#pragma GCC visibility pop
