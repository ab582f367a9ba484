"""Shares a stage's items among the calling thread and helpers from XLA's pool."""

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from cbjax_kernels.llvm import ffi
from cbjax_kernels.llvm.tracing import (
    INDEX,
    POINTER,
    Ref,
    Value,
    Variable,
    builder,
    call,
    function_body,
    loop,
    minimum,
    when,
)

# The words of a job, which is one run of a stage. It is on the heap, since a thread that starts
# late may find the call over, and the last of its users frees it.
NEXT, DONE, USERS, COUNT, FRAME, JOB_WORDS = range(6)

Body = Callable[[Value, Ref], None]  # It takes an item's number, and the call's frame.


def new_function(module: ir.Module, name: str, result: ir.Type) -> ir.Function:
    """A function of one pointer."""
    signature = ir.FunctionType(result, [POINTER])
    function = ir.Function(module, signature, module.get_unique_name(name))
    function.attributes.add("nounwind")
    return function


def share(frame: Ref, count: Value, body: Body) -> None:
    """Calls `body` for `count` items, and returns when all are done."""
    work = _worker(body)
    helper = new_function(builder().module, "helper", ir.VoidType())
    with function_body(helper):
        builder().call(work, helper.args)
        _release(Ref(helper.args[0], "int64"))
        builder().ret_void()

    with when(count > 0):
        users = minimum(ffi.thread_count(frame), count)
        job = Ref(call("calloc", POINTER, INDEX(JOB_WORDS), INDEX(8)).ir, "int64")
        job[USERS] = users
        job[COUNT] = count
        job.view("pointer")[FRAME] = Value(frame.pointer)
        for _ in loop(1, users):
            ffi.schedule(frame, helper, job)
        # The caller works too, so it never waits for a task that has yet to start.
        builder().call(work, [job.pointer])
        # Each helper has at most an item left, so sleeping would cost more.
        with _while(lambda: _load_atomically(job.at(DONE)) < count):
            call("sched_yield", ir.IntType(32))
        _release(job)


def _worker(body: Body) -> ir.Function:
    """A function that takes a job's items until none is left."""
    work = new_function(builder().module, "work", ir.VoidType())
    with function_body(work):
        job = Ref(work.args[0], "int64")
        item = Variable(_add_atomically(job.at(NEXT), 1))
        with _while(lambda: item.value < job[COUNT]):
            body(item.value, ffi.follow(job, FRAME))
            _add_atomically(job.at(DONE), 1)
            item.value = _add_atomically(job.at(NEXT), 1)
        builder().ret_void()
    return work


@contextlib.contextmanager
def _while(condition: Callable[[], Value]) -> Iterator[None]:
    test = builder().append_basic_block()
    builder().branch(test)
    builder().position_at_end(test)
    with when(condition()):
        yield
        builder().branch(test)


def _release(job: Ref) -> None:
    with when(_add_atomically(job.at(USERS), -1).equals(1)):
        call("free", ir.VoidType(), job.pointer)


def _load_atomically(word: Ref) -> Value:
    return Value(builder().load_atomic(word.pointer, "acquire", 8, typ=INDEX))


def _add_atomically(word: Ref, amount: int) -> Value:
    """Returns the word's value before."""
    return Value(builder().atomic_rmw("add", word.pointer, INDEX(amount), "acq_rel"))
