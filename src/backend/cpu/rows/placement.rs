//! Decides where each value of a pass lies: in its destination if that is safe, else in a register.

use super::code::{Action, Op, Pass, Place};
use super::tiling::Tiling;
use crate::backend::cpu::schedule::Lowering;
use crate::plan::{BufferId, Home};

/// A buffer this large will have left the caches by the time that it is read.
pub(super) const STREAMED_BYTES: usize = 32 << 20;

pub(super) fn place(pass: &mut Pass, tiling: &Tiling, lowering: &Lowering) {
    let overlap = |a, b| overlap(lowering, a, b);
    copy_before_overwriting(&mut pass.ops, overlap);
    patch_in_place(pass, tiling, lowering);
    stream_large_stores(&mut pass.ops, tiling, lowering);
    compute_in_destinations(pass, tiling, overlap);
    allocate_registers(pass);
}

/// Whether two buffers may share memory, as one does with the dying buffer that it reuses.
fn overlap(lowering: &Lowering, a: BufferId, b: BufferId) -> bool {
    let (first, second) = (lowering.buffer(a), lowering.buffer(b));
    match (&first.home, &second.home) {
        (&Home::Arena(a), &Home::Arena(b)) => a < b + second.bytes() && b < a + first.bytes(),
        (Home::Variable(a), Home::Variable(b)) => a == b,
        _ => a == b,
    }
}

fn stored_buffer(op: &Op) -> Option<BufferId> {
    match &op.action {
        Action::Store(access) | Action::StoreOnce(access) => Some(access.buffer),
        _ => None,
    }
}

/// For each op, the last that uses its value, or else itself.
fn last_uses(ops: &[Op]) -> Vec<usize> {
    let mut last: Vec<usize> = (0..ops.len()).collect();
    for (index, op) in ops.iter().enumerate() {
        op.operands.iter().for_each(|&operand| last[operand] = index);
    }
    last
}

/// A value that is stored straight from memory must be copied if some store may overwrite it.
fn copy_before_overwriting(ops: &mut [Op], overlap: impl Fn(BufferId, BufferId) -> bool) {
    let stores: Vec<_> =
        ops.iter().filter_map(|op| Some((stored_buffer(op)?, op.operands[0]))).collect();
    for &(_, source) in &stores {
        let op = &mut ops[source];
        if let Place::Memory(access, _) = &op.place
            && stores.iter().any(|&(buffer, _)| overlap(buffer, access.buffer))
        {
            (op.action, op.place) = (Action::Load(access.clone()), Place::Register(0));
        }
    }
}

/// Turns `x = select(row condition, x, constant)` into a store of just the rows that change. That is
/// how a clipped sum drops an example, and usually it drops none.
fn patch_in_place(pass: &mut Pass, tiling: &Tiling, lowering: &Lowering) {
    let ops = &mut pass.ops;
    for store in 0..ops.len() {
        let Action::Store(access) = &ops[store].action else { continue };
        let (select, size) = (ops[store].operands[0], ops[store].size);
        let (Action::Choose, &[condition, a, b]) = (&ops[select].action, &ops[select].operands[..])
        else {
            continue;
        };
        let is_destination = |op: usize| {
            matches!(&ops[op].place, Place::Memory(old, _) if old.position == access.position
                && starts_together(lowering, old.buffer, access.buffer))
                && ops[op].size == size
        };
        let is_constant = |op: usize| matches!(ops[op].place, Place::Constant(_));
        let (value, when) = if is_destination(a) && is_constant(b) {
            (b, false)
        } else if is_destination(b) && is_constant(a) {
            (a, true)
        } else {
            continue;
        };
        if let Some(pitch) = tiling.pitch_in_place(&access.position.strides) {
            ops[store].action = Action::Patch { access: access.clone(), pitch, when };
            ops[store].operands = vec![condition, value];
            drop_if_unused(ops, select);
        }
    }
}

pub(super) fn starts_together(lowering: &Lowering, a: BufferId, b: BufferId) -> bool {
    match (&lowering.buffer(a).home, &lowering.buffer(b).home) {
        (Home::Arena(a), Home::Arena(b)) => a == b,
        _ => a == b,
    }
}

/// Leaves a value that costs nothing in its place, so that no index changes.
fn drop_if_unused(ops: &mut [Op], index: usize) {
    let is_used = ops.iter().any(|op| op.operands.contains(&index));
    let op = &mut ops[index];
    if !is_used && matches!(op.place, Place::Register(_)) {
        (op.action, op.place, op.operands) = (Action::Present, Place::Constant(0), Vec::new());
    }
}

fn stream_large_stores(ops: &mut [Op], tiling: &Tiling, lowering: &Lowering) {
    for store in 0..ops.len() {
        let Action::Store(access) = &ops[store].action else { continue };
        let is_read = |op: &Op| match &op.place {
            Place::Memory(read, _) => overlap(lowering, read.buffer, access.buffer),
            _ => false,
        };
        if lowering.buffer(access.buffer).bytes() >= STREAMED_BYTES
            && ops[ops[store].operands[0]].spread == tiling.full()
            && !ops.iter().any(is_read)
            && let Some(pitch) = tiling.pitch_in_place(&access.position.strides)
        {
            ops[store].action = Action::Stream(access.clone(), pitch);
        }
    }
}

/// Drops a store by computing its value in place, if every read of that memory is over by then.
fn compute_in_destinations(
    pass: &mut Pass,
    tiling: &Tiling,
    overlap: impl Fn(BufferId, BufferId) -> bool,
) {
    let ops = &mut pass.ops;
    let read = |(index, (op, last_use)): (usize, (&Op, usize))| match (&op.action, &op.place) {
        (Action::Present, Place::Memory(access, _)) => Some((access.buffer, last_use)),
        (Action::Load(access) | Action::Pick(access, _), _) => Some((access.buffer, index)),
        (Action::Gather { table, .. }, _) => Some((*table, index)),
        _ => None,
    };
    let reads: Vec<_> = ops.iter().zip(last_uses(ops)).enumerate().filter_map(read).collect();
    for store in 0..ops.len() {
        let Action::Store(access) = &ops[store].action else { continue };
        let source = ops[store].operands[0];
        let movable = source >= pass.head
            && matches!(ops[source].place, Place::Register(_))
            && ops[source].spread == tiling.full()
            && reads
                .iter()
                .all(|&(buffer, until)| until < source || !overlap(buffer, access.buffer));
        if movable && let Some(pitch) = tiling.pitch_in_place(&access.position.strides) {
            ops[source].place = Place::Memory(access.clone(), pitch);
            ops[store].action = Action::Present;
        }
    }
    // Nothing refers to a store, and stores come last, so no index changes.
    ops.retain(|op| !matches!((&op.action, &op.place), (Action::Present, Place::Nowhere)));
}

/// Reuses the register that was freed last, which is the likeliest to be in the cache.
fn allocate_registers(pass: &mut Pass) {
    let mut last = last_uses(&pass.ops);
    // What the head hands to the sweep is needed for every tile.
    last[..pass.head]
        .iter_mut()
        .filter(|last| **last >= pass.head)
        .for_each(|last| *last = usize::MAX);
    let mut free = Vec::new();
    for index in 0..pass.ops.len() {
        if let Place::Register(register) = &mut pass.ops[index].place {
            *register = free.pop().unwrap_or(pass.registers);
            pass.registers = pass.registers.max(*register + 1);
        }
        for &value in pass.ops[index].operands.iter().chain([&index]) {
            if last[value] == index
                && let Place::Register(register) = pass.ops[value].place
            {
                free.push(register);
                last[value] = usize::MAX;
            }
        }
    }
}
