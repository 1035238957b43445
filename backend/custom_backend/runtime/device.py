"""One open device: its in-order queue, its buffers, and every transfer to or from it."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import pyopencl as cl

from custom_backend import errors
from custom_backend.runtime import counters, native, pages, programs, stacks
from custom_backend.runtime.buffer import Argument, Buffer
from custom_backend.runtime.discovery import DeviceInfo
from custom_backend.runtime.schedule import Schedule, choose, this_thread
from custom_backend.runtime.signals import handlers_preserved
from custom_backend.runtime.sizes import Size
from custom_backend.runtime.variables import ARGUMENT_PATCH, PATCH_KINDS, ArgumentPatch

_GRID = native.layouts.packer("Grid", "rank", "items", "group", "is_divisible")
_THREAD_LOCAL_EXEC = 1 << 31  # Intel's queue property: a command is done when its call returns
_FINE_GRAINED, _SVM_ALIGNMENT = cl.device_svm_capabilities.FINE_GRAIN_BUFFER, 128
_KERNELS_GROUP = cl.kernel_work_group_info.WORK_GROUP_SIZE
_COMPLETE = cl.command_execution_status.COMPLETE
_MEMORY_CODES = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)
_ENDED_ABNORMALLY = cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
_KILLED_ON_NVIDIA = (cl.status_code.OUT_OF_RESOURCES, cl.status_code.INVALID_COMMAND_QUEUE)
_KILLED = (
    "the driver ended a kernel before it was done, so recent results are invalid. On a GPU that "
    "drives a display, a watchdog does that to a launch that takes seconds."
)
BAD_FORK = (
    "The custom device cannot be used in a forked process, because OpenCL had already started in "
    "its parent. Use the 'spawn' start method, or keep the child on the CPU."
)


class Device:
    def __init__(self, index: int, info: DeviceInfo) -> None:
        self.index = index
        self.info = info
        self._schedule = choose(info)
        self.max_argument_bytes = info.handle.max_parameter_size
        self._built: list[tuple[cl.Program, cl.Kernel]] = []
        # The limits of kernels that do not fit the group that they were built for.
        self._smaller_groups: dict[cl.Kernel, int] = {}
        # Gives scratch memory and its owner. A binding swaps in its own allocator.
        self.borrow: Callable[[int], tuple[Buffer, object]] = lambda n: (self.allocate(n), None)
        try:
            with handlers_preserved():
                self.context = cl.Context([info.handle])
                timed = cl.command_queue_properties.PROFILING_ENABLE
                self._queue = cl.CommandQueue(self.context, properties=timed)
                self._side_queue = cl.CommandQueue(self.context)  # so as not to wait for kernels
                runs_inline = "cl_intel_exec_by_local_thread" in info.handle.extensions.split()
                flags: Any = _THREAD_LOCAL_EXEC
                self._inline_queues = [
                    cl.CommandQueue(self.context, properties=flags)
                    for _ in range(self._schedule.units if runs_inline else 0)
                ]
        except cl.Error as error:
            raise self._translated(error) from None
        handles = array("Q", [queue.int_ptr for queue in self._inline_queues])
        self.queue: int = native.open_queue(
            index, self._queue.int_ptr, handles.tobytes(), len(handles)
        )
        self.state = native.state_of(self.queue).contents
        self.state.has_one_core = self._schedule.units == 1
        self.state.max_host_threads = len(self._inline_queues) if info.is_native_cpu else 0
        self.state.has_svm_buffers = bool(
            self.state.max_host_threads and info.handle.svm_capabilities & _FINE_GRAINED
        )
        # See Note [The device lock] in csrc/queue.h.
        self.lock = native.lock_of(self.queue)
        self.deferring_lock = native.lock_of(self.queue, "lock_deferring")
        self.placeholder = self.allocate(16)  # the buffer of every empty view

    @property
    def schedule(self) -> Schedule:
        schedule, largest = self._schedule, this_thread.largest_group
        if 0 < largest < schedule.sizes.group:
            return schedule._replace(sizes=schedule.sizes._replace(group=largest))
        return schedule

    @schedule.setter
    def schedule(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.state.schedule += 1  # part of every plan's key

    @property
    def can_use_host_threads(self) -> bool:
        """See Note [Kernels on the host's threads] in csrc/host_threads.h."""
        state = self.state
        return self._schedule.is_cpu and state.max_host_threads > 0 and not state.is_shared

    @property
    def has_fast_float64(self) -> bool:
        """Most GPUs run it at a sixteenth of the rate or less, and OpenCL does not say which."""
        return self.info.has_float64 and self._schedule.is_cpu

    def allocate(self, nbytes: int, in_own_pages: bool = True) -> Buffer:
        self._refuse_fork()
        flags = int(cl.mem_flags.READ_WRITE)
        backing: Any = None
        try:
            if self.info.kind == "cpu" and in_own_pages and nbytes >= pages.SMALLEST:
                flags, backing = flags | cl.mem_flags.USE_HOST_PTR, pages.backing(nbytes)
            elif in_own_pages and self.state.has_svm_buffers and self.info.kind == "cpu":
                backing = cl.fsvm_empty(self.context, nbytes, "B", alignment=_SVM_ALIGNMENT)
                flags |= cl.mem_flags.USE_HOST_PTR
            elif self.info.kind == "cpu":
                flags |= cl.mem_flags.ALLOC_HOST_PTR  # or PoCL aborts later when memory is short
            buffer = cl.Buffer(self.context, flags, nbytes, backing)
            if self.info.kind != "cpu":
                self._commit(buffer)
        except cl.Error as error:
            is_full = error.code == cl.status_code.OUT_OF_RESOURCES
            raise self.failure(_MEMORY_CODES[0] if is_full else error.code, str(error)) from None
        except OSError as error:
            raise errors.out_of_memory_type(f"custom out of memory. {error}") from None
        return self.wrap_buffer(buffer)

    def wrap_buffer(self, memory: cl.Buffer) -> Buffer:
        with self.lock:
            self.state.buffers_made += 1
        return Buffer(memory, self)

    def shared_queue(self) -> cl.CommandQueue:
        """The main queue, for other code. We cannot see its commands, so no later launch runs inline."""
        self._refuse_fork()
        with self.lock:
            self.state.is_shared = True
        return self._queue

    def note_sharing(self, memory: cl.Buffer) -> None:
        """Other code can now write to it unseen."""
        native.note_sharing(self.queue, memory.int_ptr)

    def table(self, host: memoryview) -> Buffer:
        """Constants. The runtime owns their memory, since a plan may hold it longer than Python does."""
        buffer = self.allocate(host.nbytes, in_own_pages=False)
        self.upload(buffer, 0, host)
        return buffer

    def pinned(self, nbytes: int) -> Any:
        """Host memory that the driver has locked for its transfers, as an array that owns it."""
        buffer = self._call(cl.Buffer, self.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        return self._call(cl.enqueue_map_buffer, self._side_queue, buffer, flags, 0, nbytes, "B")[0]

    def _commit(self, buffer: cl.Buffer) -> None:
        """Most drivers find memory for a buffer, or fail to, only when it is first used."""
        stacks.on_large_stack(cl.enqueue_fill_buffer(self._side_queue, buffer, b"\0", 0, 1).wait)

    def build(self, source: str, name: str) -> cl.Kernel:
        self._refuse_fork()
        with self.lock:
            program, kernel, const_arguments = stacks.on_large_stack(
                programs.build, self.context, self.info, source, name
            )
            native.set_const_arguments(self.queue, kernel.int_ptr, const_arguments)
            # Plans hold bare handles, and on Intel's runtime a kernel does not keep its program.
            self._built.append((program, kernel))
            allowed: Any = kernel.get_work_group_info(_KERNELS_GROUP, self.info.handle)
            if allowed < self.schedule.group:
                self._smaller_groups[kernel] = allowed
            return kernel

    def set_packer(self, kernel: cl.Kernel, packer: cl.Kernel) -> None:
        """See Note [Packed weights] in csrc/packed_weights.h."""
        native.set_packer(self.queue, kernel.int_ptr, packer.int_ptr, packer.num_args)

    def require_group_size(self, kernel: cl.Kernel) -> cl.Kernel:
        """A kernel that needs many registers may be allowed fewer items than the device is."""
        if self._smaller_groups and (allowed := self._smaller_groups.get(kernel)):
            text = f"{self.info.name} runs the kernel {kernel.function_name} only in work-groups of {allowed}."
            raise errors.SmallerGroupError(text, 1 << allowed.bit_length() - 1)
        return kernel

    def build_described(self, source: str) -> dict[str, cl.Kernel]:
        """All of its kernels, which can be asked about their parameters."""
        self._refuse_fork()
        with self.lock:
            program = stacks.on_large_stack(
                programs.from_source,
                self.context,
                self.info,
                source,
                "A kernel",
                "-cl-kernel-arg-info",
            )
            kernels = {
                name: cl.Kernel(program, name) for name in program.kernel_names.split(";") if name
            }
            self._built += [(program, kernel) for kernel in kernels.values()]
            return kernels

    def launch(self, kernel: cl.Kernel, items: int, *arguments: Argument) -> None:
        """Enqueue at least `items` work-items, in groups of the schedule's size."""
        group = self.schedule.group
        self.launch_grid(
            kernel,
            ((items + (group - 1)) // group * group,),
            (group,),
            arguments,
            self._schedule.is_cpu,
        )

    def launch_grid(
        self,
        kernel: cl.Kernel,
        items: Sequence[int],
        group: Sequence[int],
        arguments: Sequence[Argument],
        is_divisible: bool = False,
    ) -> None:
        """In up to three dimensions. Without a `group`, the runtime chooses one."""
        self._refuse_fork()
        parts: list[bytes] = []
        sizes = array("H")
        patches: list[ArgumentPatch] = []
        argument: Any
        for argument in arguments:
            if type(argument) is Buffer:
                sizes.append(0)
                parts.append(argument.handle)
                continue
            if type(argument) is not bytes:
                patches += argument.patches_at(len(b"".join(parts)))
                argument = argument.value
            sizes.append(len(argument))
            parts.append(argument)
        count: Any = items[0]
        if type(count) is Size:
            patches.append((0, PATCH_KINDS["kGridSize"], count.register, 0))
            items = (count.value, *items[1:])
        items_3d, group_3d = (*items, 1, 1)[:3], (*group, 0, 0, 0)[:3]
        grid, data = _GRID.pack(len(items), *items_3d, *group_3d, is_divisible), b"".join(parts)
        code = native.launch(
            self.queue, kernel.int_ptr, grid, sizes.tobytes(), len(sizes),
            data, len(data), b"".join(starmap(ARGUMENT_PATCH.pack, patches)) if patches else None, len(patches),
        )  # fmt: skip
        if code:
            raise self.failure(code)

    def upload(self, buffer: Buffer, offset: int, host: memoryview) -> None:
        """Blocks, so the caller may change or free `host` at once."""
        self._natively(native.upload, buffer.int_ptr, offset, host.nbytes, _address_of(host))

    def download(
        self,
        host: memoryview,
        buffer: Buffer,
        offset: int,
        purpose: counters.Purpose,
        keeps_plan: bool = False,
    ) -> None:
        """The op may branch on the data, so it gets no plan, unless the caller tells the recording of it."""
        if not keeps_plan:
            native.mark_uncacheable("it reads from the device")
        counters.announce_download(purpose, host.nbytes)
        self._natively(native.download, buffer.int_ptr, offset, host.nbytes, _address_of(host))

    def note_download(self, host: memoryview, buffer: Buffer, offset: int) -> bool:
        """Tells the recording of one. True in a trace, which must not download."""
        address = _address_of(host)
        return bool(native.note_download(self.queue, buffer.int_ptr, offset, host.nbytes, address))

    def finish(self) -> None:
        self._natively(native.finish)

    def mark(self) -> cl.Event:
        """An event that completes with everything enqueued so far."""
        is_reached = self.can_use_host_threads and self.is_idle()
        event = self._call(cl.enqueue_marker, self._queue)
        # Kernels on the host's threads would delay the worker that reads the marker's time.
        self._call(event.wait if is_reached else self._queue.flush)
        return event

    def has_reached(self, event: cl.Event) -> bool:
        self._refuse_fork()
        status = event.command_execution_status
        if status < _COMPLETE:
            raise self.failure(_ENDED_ABNORMALLY)
        return status == _COMPLETE

    def is_idle(self) -> bool:
        return bool(self._natively(native.is_idle))

    def nanoseconds_at(self, event: cl.Event) -> int:
        """The device's clock when the event completed."""
        self.wait_for(event)
        return event.profile.end

    def wait_for(self, event: cl.Event) -> None:
        self._call(event.wait)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._refuse_fork()
        try:
            return stacks.on_large_stack(function, *args, **kwargs)
        except cl.Error as error:
            raise self._translated(error) from None

    def _natively(self, function: Callable[..., int], *arguments: int) -> int:
        self._refuse_fork()
        code = function(self.queue, *arguments)
        if code < 0:
            raise self.failure(code)
        return code

    def _refuse_fork(self) -> None:
        if self.state.is_forked:
            raise errors.DeviceError(BAD_FORK)

    def _translated(self, error: cl.Error) -> Exception:
        return self.failure(error.code, str(error))

    def failure(self, code: int, text: str = "") -> Exception:
        text = text or cl.status_code.to_string(code, "status %d")  # type: ignore[operator]
        if code == _ENDED_ABNORMALLY:
            text = _KILLED
        elif code in _KILLED_ON_NVIDIA and native.shared.launches:
            text = f"{text}. After a launch, this usually means that {_KILLED}"
        if code in _MEMORY_CODES:
            return errors.out_of_memory_type(f"custom out of memory. {self.info.name}: {text}")
        return errors.DeviceError(f"OpenCL failed on {self.info.name}: {text}")


def _address_of(host: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(host))
