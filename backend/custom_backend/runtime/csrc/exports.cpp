// What native.py calls. A negative result is an OpenCL status code.
#include <cstring>

#include "queue.h"
#include "stacks.h"

extern "C" char _Py_NoneStruct;  // from the running interpreter, so that its headers need not be installed

namespace custom {
namespace {

template <typename Action>
int32_t code_of(Action action) {
  try {
    action();
    return 0;
  } catch (const Failure& failure) {
    return failure.code;
  } catch (const std::bad_alloc&) {
    return kOutOfHostMemory;
  }
}

}  // namespace

extern "C" {

Queue* custom_open(int index, cl_queue main, const cl_queue* inline_queues, size_t count) {
  return new Queue(index, main, {inline_queues, inline_queues + count});
}
Queue::State* custom_state(Queue* queue) { return &queue->state; }
void custom_abandon(Queue* queue) { queue->abandon(); }
void custom_lock(Queue* queue) { queue->lock(); }
void custom_unlock(Queue* queue, void*, void*, void*) { queue->unlock(); }  // as an __exit__
void custom_lock_deferring(Queue* queue) { queue->lock(), queue->state.deferring++; }

// If an exception skipped the holder's read of the status record, any error in it is stale and must not be raised later.
void custom_unlock_deferring(Queue* queue, void* exception_type, void*, void*) {
  Queue::State& state = queue->state;
  if (!--state.deferring && exception_type != &_Py_NoneStruct && !shared.is_deferred && state.has_deferred_checks) {
    state.may_hold_stale_error = true;
    state.has_deferred_checks = false;
  }
  queue->unlock();
}

int32_t custom_owns_lock(Queue* queue) { return queue->is_mine(); }
int32_t custom_has_large_stack() { return has_large_stack(); }
void custom_count_build() { shared.builds++; }

void custom_set_const_arguments(Queue* queue, cl_kernel kernel, uint64_t bits) { queue->set_const_arguments(kernel, bits); }
void custom_set_packer(Queue* queue, cl_kernel kernel, cl_kernel packer, size_t arguments) {
  queue->set_packer(kernel, packer, arguments);
}
void custom_note_sharing(Queue* queue, cl_mem buffer) { queue->packed_weights.note_sharing(buffer); }

int32_t custom_launch(Queue* queue, cl_kernel kernel, const char* grid, const uint16_t* sizes,
                      size_t arguments, const char* data, size_t bytes, const ArgumentPatch* patches, size_t patch_count) {
  return code_of([&] {
    Launch launch{kernel, {}, {sizes, sizes + arguments}, {data, data + bytes}, {patches, patches + patch_count}};
    std::memcpy(&launch.grid, grid, sizeof launch.grid);
    queue->launch(launch);
  });
}

int32_t custom_upload(Queue* queue, cl_mem buffer, size_t offset, size_t bytes, const void* host) {
  return code_of([&] { queue->upload({buffer, offset, bytes, host}); });
}

int32_t custom_download(Queue* queue, cl_mem buffer, size_t offset, size_t bytes, void* host) {
  return code_of([&] { queue->download(host, buffer, offset, bytes); });
}

int32_t custom_note_download(Queue* queue, cl_mem buffer, size_t offset, size_t bytes, void* host) {
  return listener && listener->takes(*queue, Download{buffer, offset, bytes, host});
}

int32_t custom_knows_sizes(size_t count, int64_t* values) { return listener && listener->knows({nullptr, 0, count, values}); }

void custom_note_size_read(Queue* queue, cl_mem buffer, size_t offset, size_t count, int64_t* values) {
  if (listener) listener->has_read(*queue, {buffer, offset, count, values});
}

int32_t custom_finish(Queue* queue) {
  return code_of([&] { queue->finish(); });
}

int32_t custom_is_idle(Queue* queue) {
  bool is_idle = false;
  const int32_t code = code_of([&] { is_idle = queue->is_idle(); });
  return code ? code : is_idle;
}

Flag custom_note(Queue* queue, Note note, int64_t address, const char* reason) {
  return listener ? listener->note(queue, note, address, reason) : Flag::kUnread;
}
}

}  // namespace custom
