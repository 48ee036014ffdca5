"""A program as the source of a Triton kernel, which works on blocks of rows by columns."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from .._compiler.expression import ALL, FLOAT8, Address, in_order
from .._compiler.program import Program, Step, Store, Sweep
from .grid import Grid
from .triton_blocks import Alignment, Blocks

_TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "neg": "{} * -1.0",
    "eq": "{} == {}",
    "floor": "tl.floor({})",
    "significand": "({}.to(tl.int32, bitcast=True) & 0x7FFFFF | 0x3F800000).to(tl.float32, bitcast=True)",
    "binade": "({}.to(tl.int32, bitcast=True) >> 23 & 255).to(tl.float32) - 127.0",
    "detach": "{}",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "to_float": "{}.to(tl.float32)",
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt_rn({})",
    "exp2": "tl.exp2({})",
    "where": "tl.where({}.to(tl.int1), {}, {})",
    "pair": "tl.join({}, {})",
    "member": "tl.split({})[{attr}]",
    "equals": "{} == {attr}",
    "is_in_range": "({0} >= 0) & ({0} < all_width)",
    "is_column": "{} == all_columns",
    "round": "{}.to(tl.{attr}).to(tl.float32)",
    "exponent": "({}.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)",
    "copysign": "tl.where({1}.to(tl.int32, bitcast=True) < 0, tl.abs({0}) * -1.0, tl.abs({0}))",
    "option": "tl.full([1, 1], option_{attr}, tl.float32)",
    "width": "tl.full([1, 1], all_width, tl.float32)",
}
_IDENTITY = {"sum": "0.0", "max": "float('-inf')", "running_sum_exp": "float('-inf')"}
_LOWEST = "tl.full([1, 1], -3.4028234e38, tl.float32)"  # a peak of -inf would give NaN


def integers(grid: Grid) -> list[int]:
    """The arguments that follow a kernel's tensors and options, in the order of `TritonSource.integers`."""
    strides = [s for each in (*grid.strides, grid.chunk_strides) for s in each if s]
    return [
        grid.tiles,
        grid.chunks,
        grid.span,
        grid.chunk_rows,
        grid.width,
        grid.half,
        *grid.sizes[1:],
        *strides,
    ]


def _multiple(integer: str, of: int) -> str:
    """Rounds down, which shows Triton what divides the result."""
    return integer if of == 1 else f"({integer} // {of} * {of})"


class TritonSource:
    """One kernel for all grids of an alignment. A formula's names get prefixes, so that none clashes."""

    def __init__(self, name: str, program: Program, blocks: Blocks, alignment: Alignment) -> None:
        self.name, self.program, self.blocks, self.alignment = name, program, blocks, alignment
        self.multiples = dict(zip(program.tensors, alignment.strides, strict=True))
        self.dims = len(alignment.strides[0]) - 1
        self.peeled = alignment.peeled if blocks.looped else ()
        self.is_aligned = False  # whether the current block is between a peeled row's head and tail
        self.block_columns = dict(blocks.domains)
        self.integers = ["tiles", "chunks", "span", "chunk_rows", "width", "half"]
        self.integers += [f"size{dim}" for dim in range(1, self.dims)]
        for tensor, multiples in self.multiples.items():
            self.integers += [f"stride{dim}_of_{tensor}" for dim in range(self.dims) if multiples[dim]]
        self.integers += [
            f"stride{self.dims}_of_{tensor}" for tensor, each in self.multiples.items() if each[-1]
        ]
        self.lines: list[str] = []
        self.depth = 1
        self.known: set[int] = set()
        # Triton's `/` is two units off, which shows only in float32.
        self.writes_float32 = any(
            store.address.part and store.address.dtype in ("float32", "complex64") and not store.accumulate
            for store in program.stores
        )
        self.sums = {store: f"sum{i}" for i, store in enumerate(program.stores) if store.accumulate}

    def text(self) -> str:
        self.locate_task()
        if not self.blocks.looped:
            for domain in self.block_columns:
                self.set_columns(domain, "start" if self.program.is_elementwise else "0")
            for store, total in self.sums.items():
                shape = self.shape(store.address, self.blocks.rows)
                self.line(f"{total} = tl.zeros({shape}, tl.float32)")
        with self.block(f"for top in range(first, last, {self.blocks.rows}):"):
            self.locate_rows()
            if not self.blocks.looped:
                # All loads go first, to be in flight together.
                for index, step in enumerate(self.program.steps):
                    if step.op == "load":
                        self.value(index)
            for sweep in self.program.sweeps():
                self.sweep(sweep)
        if not self.blocks.looped:
            for store, total in self.sums.items():
                self.write_sum(store, total)
        parameters = [f"base_of_{name}" for name in self.program.tensors]
        parameters += [f"option_{name}" for name in self.program.options]
        parameters += [f"{name}: tl.int64" for name in self.integers]
        return "\n".join([f"def {self.name}({', '.join(parameters)}):", *self.lines, ""])

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self.depth += 1
        yield
        self.depth -= 1

    # Addresses

    def locate_task(self) -> None:
        self.line("task = tl.program_id(0).to(tl.int64)")
        if self.program.is_elementwise:
            self.line("chunk = task // tiles")
            self.line(f"start = task % tiles * {self.blocks.widest}")
        else:
            self.line("chunk = task")
        self.line("first = chunk // chunks * span + chunk % chunks * chunk_rows")
        self.line("last = tl.minimum(first + chunk_rows, (chunk // chunks + 1) * span)")
        self.line(f"all_width = {_multiple('width', self.alignment.width)}")
        if self.alignment.half:
            self.line(f"half_width = {_multiple('half', self.alignment.half)}")
            self.line("rest_width = all_width - 2 * half_width")
        for domain, width in self.program.fixed_widths.items():
            self.line(f"{domain}_width = {width}")

    def locate_rows(self) -> None:
        self.line(f"index0 = top + tl.arange(0, {self.blocks.rows}).to(tl.int64)[:, None]")
        self.line("live = index0 < last")
        for dim in range(self.dims - 1, 0, -1):
            self.line(f"index{dim} = index0 % size{dim}")
            self.line(f"index0 = index0 // size{dim}")
        for name, multiples in self.multiples.items():
            terms = [f"index{dim} * {self.stride(name, dim)}" for dim in range(self.dims) if multiples[dim]]
            self.line(f"offset_of_{name} = {' + '.join(terms) or 'index0 * 0'}")
            self.line(f"rows_of_{name} = base_of_{name} + offset_of_{name}")
        if self.peeled:
            unit = self.alignment.unit
            self.line(f"head = -offset_of_{self.peeled[0]} & {unit - 1}")
            self.line(f"body_width = {_multiple('(all_width - head)', unit)}")
            for name in self.peeled:
                self.line(
                    f"body_of_{name} = base_of_{name} + {_multiple(f'(offset_of_{name} + head)', unit)}"
                )

    def stride(self, name: str, dim: int) -> str:
        stride = _multiple(f"stride{dim}_of_{name}", self.multiples[name][dim])
        is_complex = self.program.dtypes[self.program.tensors.index(name)] == "complex64"
        return f"{stride} * 2" if is_complex else stride

    def set_columns(self, domain: str, start: str) -> None:
        columns = self.block_columns[domain]
        self.line(f"{domain}_columns = {start} + tl.arange(0, {columns})[None, :]")
        self.line(f"{domain}_pairs = 2 * {start} + tl.arange(0, {2 * columns})[None, :]")
        self.line(f"{domain}_exists = {domain}_columns < {domain}_width")

    def column_loops(self, domain: str) -> Iterator[None]:
        """Open each of the loops that together cover a wide row, for the caller to fill."""
        columns = self.block_columns[domain]
        if self.peeled and domain == "all":
            # Head and tail share a block. No two threads have the same column, which one might overwrite.
            self.block_columns[domain] = 64 * self.blocks.warps
            with self.block("for _ in range(1):"):  # a scope, since these values have another shape
                self.line(f"lanes = tl.arange(0, {self.block_columns[domain]})[None, :]")
                self.line("all_columns = tl.where(lanes < head, lanes, lanes + body_width)")
                self.line("all_exists = all_columns < all_width")
                yield
            self.block_columns[domain], self.is_aligned = columns, True
        with self.block(f"for left in range(0, {domain}_width, {columns}):"):
            if self.is_aligned:
                self.line(f"body_columns = left + tl.arange(0, {columns})[None, :]")
                self.line("all_columns = head + body_columns")
                self.line("all_exists = body_columns < body_width")
            else:
                self.set_columns(domain, "left")
            yield
        self.is_aligned = False

    def shape(self, address: Address, rows: int) -> list[int]:
        part = address.part or ALL
        return [rows, self.block_columns[part.domain] if address.part else 1, *([2] if part.paired else [])]

    def columns(self, address: Address, rows: str = "") -> tuple[str, str]:
        """A block's pointers, and which of its columns exist."""
        assert address.part
        if self.is_aligned and address.name in self.peeled:
            return f"body_of_{address.name} + body_columns", "all_exists"
        domain, halves_before, paired, offset = address.part
        start = rows or f"rows_of_{address.name}"
        if halves_before:
            start += f" + {halves_before} * half_width"
        if offset:
            start += f" + {offset * (2 if address.dtype == 'complex64' else 1)}"
        if paired:
            return f"{start} + {domain}_pairs", f"({domain}_pairs < 2 * {domain}_width)"
        return f"{start} + {domain}_columns", f"{domain}_exists"

    # Memory

    def load(self, address: Address) -> str:
        rows = f"rows_of_{address.name}"
        if address.part is None and address.dtype == "complex64":
            return f"tl.join(tl.load({rows}, live), tl.load({rows} + 1, live))"
        if address.part is None:
            loaded = f"tl.load({rows}, live)"
        else:
            pointers, exists = self.columns(address)
            loaded = f"tl.load({pointers}, live & {exists})"
            if address.part.paired:
                loaded = f"tl.reshape({loaded}, {self.shape(address, self.blocks.rows)})"
        return loaded if address.dtype in ("int64", "int32") else f"{loaded}.to(tl.float32)"

    def flat(self, address: Address, value: str, rows: int) -> str:
        shape = self.shape(address, rows)
        return f"tl.reshape({value}, {[rows, 2 * shape[1]]})" if len(shape) == 3 else value

    def store(self, store: Store) -> None:
        address, value = store.address, self.value(store.step)
        rows = f"rows_of_{address.name}"
        if address.dtype in FLOAT8:
            value = self.on_float8_grid(value, *FLOAT8[address.dtype])
        if store.accumulate:
            live = "live[:, :, None]" if (address.part or ALL).paired else "live"
            share = f"tl.where({live}, {value}, 0.0)"
            if self.blocks.looped:
                self.write_sum(store, share)
            else:
                self.line(f"{self.sums[store]} += {share}")
        elif address.part:
            pointers, exists = self.columns(address)
            block = self.flat(address, value, self.blocks.rows)
            self.line(f"tl.store({pointers}, {block}, live & {exists})")
        else:
            self.line(f"tl.store({rows}, {value}, live)")

    def on_float8_grid(self, value: str, fraction: int, bias: int) -> str:
        """Leave the cast nothing to round: on sm_89, Triton 3.6 would first truncate to float16."""
        power = f"({value}.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)"
        # Beside this number, a float32's last place is one step of the format.
        self.line(f"magic = tl.maximum({power}, {2.0 ** (1 - bias)}) * {1.5 * 2 ** (23 - fraction)}")
        return f"({value} + magic - magic)"

    def write_sum(self, store: Store, block: str) -> None:
        name = store.address.name
        pointers, exists = self.columns(
            store.address, f"base_of_{name} + chunk * {self.stride(name, self.dims)}"
        )
        total = self.flat(store.address, f"tl.sum({block}, 0, keep_dims=True)", 1)
        if self.blocks.looped:
            is_begun = "(tl.full([1, 1], top, tl.int64) > first)"
            total += f" + tl.load({pointers}, {exists} & {is_begun}, other=0.0)"
        self.line(f"tl.store({pointers}, {total}, {exists})")

    # Arithmetic

    def sweep(self, sweep: Sweep) -> None:
        for index in sweep.numbers:
            self.value(index)
        if not (self.blocks.looped and sweep.domain):
            for index, block in self.body(sweep).items():
                self.reduce(index, block, first=True)
        else:
            domain, numbers = sweep.domain, set(self.known)
            for index in sweep.reductions:
                identity = _IDENTITY[self.program.steps[index].op]
                self.reduce(index, f"tl.full([{self.blocks.rows}, 1], {identity}, tl.float32)", first=True)
            # The blocks' sums are added in float64, so that no error piles up.
            sums = [f"v{index}" for index in sweep.reductions if self.program.steps[index].op != "max"]
            self.cast(sums, "float64")
            for _ in self.column_loops(domain):
                for index, block in self.body(sweep).items():
                    self.reduce(index, block, first=False)
                self.known = set(numbers)
            self.cast(sums, "float32")
            if any(store.accumulate for store in sweep.stores):
                self.line("tl.debug_barrier()")  # the next row reads these sums back
        self.known.update(sweep.reductions)

    def cast(self, names: list[str], dtype: str) -> None:
        for name in names:
            self.line(f"{name} = {name}.to(tl.{dtype})")

    def reduce(self, index: int, block: str, *, first: bool) -> None:
        """Take a block of columns into a reduction."""
        op, result = self.program.steps[index].op, f"v{index}"
        if op != "running_sum_exp":
            reduced = f"tl.{op}({block}, 1, keep_dims=True)"
            merged = f"{result} + {reduced}" if op == "sum" else f"tl.maximum({result}, {reduced})"
            self.line(f"{result} = {reduced if first else merged}")
            return
        block_name, peak, old = f"block{index}_{first:d}", f"peak{index}", f"old_peak{index}"
        self.line(f"{block_name} = {block}")
        self.line(f"{old} = {_LOWEST if first else peak}")
        self.line(f"{peak} = tl.maximum({old}, tl.max({block_name}, 1, keep_dims=True))")
        earlier = "" if first else f" + {result} * tl.exp({old} - {peak})"
        self.line(f"{result} = tl.sum(tl.exp({block_name} - {peak}), 1, keep_dims=True){earlier}")

    def body(self, sweep: Sweep) -> dict[int, str]:
        """Write the sweep's stores, and give what each of its reductions takes in."""
        for store in sweep.stores:
            self.store(store)
        exists, steps = f"{sweep.domain}_exists", self.program.steps
        return {
            index: f"tl.where({exists}, {self.value(steps[index].args[0])}, {_IDENTITY[steps[index].op]})"
            for index in sweep.reductions
        }

    def value(self, index: int) -> str:
        steps = self.program.steps
        for each in in_order([index], lambda i: steps[i].args, self.known):
            self.line(f"v{each} = {self.compute(steps[each], [f'v{arg}' for arg in steps[each].args])}")
            self.known.add(each)
        return f"v{index}"

    def compute(self, step: Step, args: list[str]) -> str:
        if step.op == "load":
            return self.load(step.attr)
        if step.op == "constant":
            number = step.attr if math.isfinite(step.attr) else f"float('{step.attr}')"
            return f"tl.full([1, 1], {number}, tl.float32)"
        if step.op == "spread":
            assert step.domain
            source = self.program.steps[step.args[0]]
            members = [2] if source.op == "load" and source.attr.dtype == "complex64" else []
            shape = [self.blocks.rows, self.block_columns[step.domain], *members]
            return f"tl.broadcast_to({args[0]}, {shape})"
        if step.op == "div" and (step.domain is None or self.writes_float32):
            return f"tl.div_rn({args[0]}, {args[1]})"
        return _TEMPLATES[step.op].format(*args, attr=step.attr)
