//! Puts the steps in running order.
//!
//! That is the order of construction, except that a step which shrinks its operands runs as soon as it
//! can: while they are in cache, and so that they can be freed. The norms of a layer's gradients are
//! thus taken during the backward pass, although they are built after it.

use super::task::{TaskId, Tasks};
use crate::plan::{BufferId, Home, Step};

/// `steps` has the step of each group, unless the group only stands for a buffer.
pub(super) fn order(
    tasks: &Tasks,
    groups: &[Vec<TaskId>],
    mut steps: Vec<Option<Step>>,
) -> Vec<Step> {
    let mut group_of = vec![0; tasks.list.len()];
    for (group, members) in groups.iter().enumerate() {
        members.iter().for_each(|&member| group_of[member] = group);
    }
    let (mut waiting_for, mut followers) =
        (vec![0usize; groups.len()], vec![Vec::new(); groups.len()]);
    for (id, task) in tasks.list.iter().enumerate() {
        let needs = task.dependencies().filter(|&need| !tasks.list[need].is_source());
        for need in needs.map(|need| group_of[need]).filter(|&need| need != group_of[id]) {
            waiting_for[group_of[id]] += 1;
            followers[need].push(group_of[id]);
        }
    }

    let is_urgent = urgent(tasks, &steps);
    let (mut done, mut ordered) = (vec![false; groups.len()], Vec::new());
    let mut pending: Vec<_> = (0..groups.len()).rev().collect();
    while let Some(group) = pending.pop() {
        if std::mem::replace(&mut done[group], true) {
            continue;
        }
        ordered.extend(steps[group].take());
        for &follower in followers[group].iter().rev() {
            waiting_for[follower] -= 1;
            if waiting_for[follower] == 0 && is_urgent[follower] {
                pending.push(follower);
            }
        }
    }
    ordered
}

/// Marks each step that writes less scratch than its share of the scratch that it reads.
fn urgent(tasks: &Tasks, steps: &[Option<Step>]) -> Vec<bool> {
    let distinct = |mut buffers: Vec<BufferId>| {
        buffers.sort_unstable();
        buffers.dedup();
        buffers
    };
    let accesses = steps.iter().map(|step| step.as_ref().map(Step::buffers));
    let accesses: Vec<_> = accesses
        .map(|both| both.map(|(reads, writes)| (distinct(reads), distinct(writes))))
        .collect();
    let mut readers = vec![0; tasks.buffers.len()];
    accesses
        .iter()
        .flatten()
        .flat_map(|(reads, _)| reads)
        .for_each(|buffer| readers[buffer.0] += 1);

    let scratch = |buffer: &BufferId| match &tasks.buffers[buffer.0] {
        buffer if matches!(buffer.home, Home::Arena(_)) => buffer.bytes(),
        _ => 0,
    };
    let shrinks = |(reads, writes): &(Vec<BufferId>, Vec<BufferId>)| {
        let share: usize = reads.iter().map(|buffer| scratch(buffer) / readers[buffer.0]).sum();
        // Variables are written last, so that nothing at all can fail after the first.
        !writes.iter().any(|&buffer| tasks.is_variable(buffer))
            && writes.iter().map(scratch).sum::<usize>() < share
    };
    accesses.iter().map(|both| both.as_ref().is_none_or(shrinks)).collect()
}
