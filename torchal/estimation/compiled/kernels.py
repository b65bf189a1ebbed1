"""The loops around recorded programs. They hold none of the optimiser's logic.

A table is a float64 array with a row for each number of a problem, and a column for each problem.
Its width is a multiple of `LANES`. Threads take blocks of columns from a shared counter.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torchal.estimation.compiled.code import LANES, MASK, REAL, WHOLE, Code, Vector
from torchal.estimation.compiled.printer import printed
from torchal.models.derivatives.unroll import Program

_SUMS = "ptr noalias %point, ptr noalias %sums, i64 %width, ptr noalias %data, i64 %owner"
_SHARED = "ptr %counter, i64 %width, ptr %evaluate, ptr %data, ptr %owners"


def sums_source(program: Program, parameters: int, columns: int) -> str:
    """The sums of a program's results over one data set's rows, of which a vector holds `LANES`.

    It takes the parameters, whether a row counts, and the row's numbers. `data` holds the number
    of rows, and then each column's address and its distance between data sets.
    """
    code = Code()
    totals = [code.get(f"alloca {REAL}") for _ in program.results]
    for total in totals:
        code.store(code.constant(0.0), total)
    places = [code.get(f"mul i64 {row}, %width") for row in range(max(parameters, len(totals)))]
    theta = [code.spread(code.read("double", "%point", place)) for place in places[:parameters]]
    count, firsts = code.read("i64", "%data"), []
    for column in range(columns):
        offset = code.get(f"mul i64 %owner, {code.read('i64', '%data', 2 * column + 2)}")
        firsts.append(code.at(code.read("ptr", "%data", 2 * column + 1), offset))
    whole = code.get(code.call("llvm.smax.i64", "i64", ("i64", count), ("i64", str(LANES))))
    last = code.get(f"sub i64 {whole}, {LANES}")
    lanes = Vector(code, WHOLE, f"<{', '.join(f'i64 {lane}' for lane in range(LANES))}>")
    with code.loop(count, LANES) as row:
        # The last vector overlaps the one before it, so that it reads nothing past the end.
        first = code.get(code.call("llvm.smin.i64", "i64", ("i64", row), ("i64", last)))
        offsets = lanes.bitwise("add", code.spread(code.get(f"sub i64 {first}, {row}"), WHOLE))
        left = code.spread(code.get(f"sub i64 {count}, {row}"), WHOLE)
        counts = code.compute(MASK, f"icmp ult {offsets}, {left.name}")
        numbers = [code.load(code.at(column, first)) for column in firsts]
        terms = printed(code, program, [*theta, counts, *numbers])
        for total, term in zip(totals, terms, strict=True):
            code.store(code.load(total) + term, total)
    for total, place in zip(totals, places, strict=False):
        code.do(f"store double {code.load(total).total()}, ptr {code.at('%sums', place)}")
    return code.source("kernel", _SUMS)


def step_source(program: Program, height: int, sums: int, rules: int) -> str:
    """A program of one block's state, its sums and the rules, whose results replace the state."""
    code = Code()
    inputs = [code.load("%state", row) for row in range(height)]
    inputs += [code.load("%sums", row) for row in range(sums)]
    inputs += [code.spread(code.read("double", "%rules", rule)) for rule in range(rules)]
    for row, result in enumerate(printed(code, program, inputs)):
        code.store(result, "%state", row)
    return code.source("kernel", "ptr noalias %state, ptr noalias %sums, ptr noalias %rules")


def sweep_source() -> str:
    """Evaluates each column of the table `points` into the table `sums`."""
    code = Code()
    with _blocks(code) as block, code.loop(LANES) as lane:
        column = code.get(f"add i64 {block}, {lane}")
        _evaluate(code, code.at("%points", column), code.at("%sums", column), "%width", column)
    return code.source("kernel", f"{_SHARED}, ptr %points, ptr %sums")


def walk_source() -> str:
    """Takes up to `steps` steps of each search in a table, whose first rows are status and target.

    A vector holds `LANES` searches, of which only those still running are evaluated.
    """
    code = Code()
    state, sums = (code.get(f"alloca {REAL}, i64 {count}") for count in ("%height", "%terms"))
    with code.loop("%terms") as row:
        code.store(code.constant(0.0), sums, row)

    def is_running(pointer: str) -> str:
        return code.load(pointer).equals(0.0).anywhere()

    with _blocks(code) as block, code.when(is_running(first := code.at("%table", block))):
        with code.loop("%height") as row:
            code.store(code.load(code.at(first, code.get(f"mul i64 {row}, %width"))), state, row)
        with code.loop("%steps"), code.when(is_running(state)):
            with code.loop(LANES) as lane:
                status = code.read("double", state, lane)
                with code.when(code.get(f"fcmp oeq double {status}, 0.0")):
                    target = code.at(code.at(state, LANES), lane)
                    column = code.get(f"add i64 {block}, {lane}")
                    _evaluate(code, target, code.at(sums, lane), str(LANES), column)
            code.do(f"call void %step(ptr {state}, ptr {sums}, ptr %rules)")
        with code.loop("%height") as row:
            code.store(code.load(state, row), code.at(first, code.get(f"mul i64 {row}, %width")))
    own = "ptr %step, ptr %rules, ptr %table, i64 %height, i64 %terms, i64 %steps"
    return code.source("kernel", f"{_SHARED}, {own}")


@contextmanager
def _blocks(code: Code) -> Iterator[str]:
    """The first column of each block that this thread is first to claim."""
    with code.loop("%width", LANES):
        block = code.get(f"atomicrmw add ptr %counter, i64 {LANES} monotonic")
        with code.when(code.get(f"icmp sge i64 {block}, %width")):
            code.do("ret void")
        yield block


def _evaluate(code: Code, point: str, sums: str, width: str, column: str) -> None:
    owner = code.read("i64", "%owners", column)
    code.do(f"call void %evaluate(ptr {point}, ptr {sums}, i64 {width}, ptr %data, i64 {owner})")
