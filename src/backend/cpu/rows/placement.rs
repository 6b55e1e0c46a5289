//! Decides where each value of a pass lies: in its destination if that is safe, else in a register.

use super::code::{Action, Op, Pass, Place};
use super::tiling::Tiling;
use crate::backend::cpu::schedule::Lowering;
use crate::plan::{BufferId, Home};

pub(super) fn place(pass: &mut Pass, tiling: &Tiling, lowering: &Lowering) {
    let overlap = |a, b| overlap(lowering, a, b);
    copy_before_overwriting(&mut pass.ops, overlap);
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
