"""A kernel's side of XLA's foreign function interface: its buffers, and XLA's threads.

`xla/ffi/api/c_api.h`, in jaxlib, defines the structures that are read here by their words. Later
versions only append to them.
"""

from collections.abc import Sequence

from llvmlite import ir

from cbjax_kernels.llvm.tracing import POINTER, Ref, Value, builder, when

VERSION = 0, 3
# The words of XLA_FFI_CallFrame, XLA_FFI_Buffer and XLA_FFI_Api that are used.
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT, FRAME_ARGUMENTS, FRAME_RESULTS = 1, 2, 3, 9, 14
BUFFER_DATA, BUFFER_DIMENSIONS = 3, 5
API_SCHEDULE, API_THREADS = 17, 18
EXTENSION_METADATA = 3
METADATA_VERSION = 6  # In words of 32 bits.


def follow(structure: Ref, word: int) -> Ref:
    """The structure that a word of this one points to."""
    return Ref(structure.view("pointer")[word].ir, "pointer")


def buffers(frame: Ref, dtypes: Sequence[str], inputs: int) -> list[Ref]:
    """A call's arguments, and then its results."""
    arguments = follow(frame, FRAME_ARGUMENTS)
    results = follow(frame, FRAME_RESULTS)
    found = [follow(arguments, number) for number in range(inputs)]
    found += [follow(results, number) for number in range(len(dtypes) - inputs)]
    return [
        Ref(buffer[BUFFER_DATA].ir, dtype, follow(buffer, BUFFER_DIMENSIONS).view("int64"))
        for buffer, dtype in zip(found, dtypes, strict=True)
    ]


def answer_for_metadata(frame: Ref) -> None:
    """When a handler is registered, XLA calls it with an extension that asks for its version."""
    with when(~frame.view("int64")[FRAME_EXTENSION].equals(0)):
        metadata = follow(follow(frame, FRAME_EXTENSION), EXTENSION_METADATA).view("int32")
        for word, number in enumerate(VERSION, METADATA_VERSION):
            metadata[word] = number
        builder().ret(POINTER(None))


def thread_count(frame: Ref) -> Value:
    count = Ref.scratch(1, "int64")
    count[0] = 1  # It stays so if XLA has no pool.
    _call_xla(frame, API_THREADS, count.pointer)
    return count[0]


def schedule(frame: Ref, function: ir.Function, argument: Ref) -> None:
    """Has one of XLA's threads call the function, sooner or later."""
    _call_xla(frame, API_SCHEDULE, function, argument.pointer)


def _call_xla(frame: Ref, function: int, *pointers: ir.Value) -> None:
    """Its argument is a structure of its own size, no extension, the context and these pointers."""
    fields = [POINTER(None), frame[FRAME_CONTEXT].ir, *pointers]
    arguments = Ref.scratch(1 + len(fields), "pointer")
    arguments.view("int64")[0] = 8 * (1 + len(fields))
    for word, field in enumerate(fields, 1):
        arguments[word] = Value(field)
    address = follow(frame, FRAME_API).view("int64")[function]
    callee = builder().inttoptr(address.ir, ir.FunctionType(POINTER, [POINTER]).as_pointer())
    builder().call(callee, [arguments.pointer])
