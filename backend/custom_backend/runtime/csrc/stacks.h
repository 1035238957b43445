// A CPU runtime runs kernels on the stack of the thread that waits for them. stacks.py does the same for builds.
#pragma once

#include <pthread.h>

#include "opencl.h"

namespace custom {

constexpr size_t kLeastStack = 2 << 20, kLentStack = 8 << 20;
constexpr int32_t kOutOfHostMemory = -6;

inline bool has_large_stack() {
  thread_local const bool answer = [] {
    pthread_attr_t attributes;
    size_t size = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
      pthread_attr_getstacksize(&attributes, &size);
      pthread_attr_destroy(&attributes);
    }
    return size >= kLeastStack;
  }();
  return answer;
}

// Runs an OpenCL call, on a thread with a large stack if this one's is small.
template <typename Call>
int32_t on_large_stack(Call call) {
  if (has_large_stack()) return call();
  int32_t code = kOutOfHostMemory;
  auto work = [&] { code = call(); };
  const auto start = [](void* given) -> void* {
    (*static_cast<decltype(work)*>(given))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kLentStack);
  pthread_t thread;
  if (pthread_create(&thread, &attributes, start, &work) == 0) pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  return code;
}

}  // namespace custom
