//! Groups tasks into row programs.
//!
//! Every group has a position, and depends only on groups at earlier positions. Two groups merge
//! if one can move to the other's position without breaking that, so no merge can make a cycle and
//! each is decided by looking at the two groups' own edges. A merge never adds memory traffic; the
//! passes only choose which merges get the first chance.

use std::collections::HashMap;

use super::domain::Domain;
use super::task::{Origin, Task, TaskId, Tasks, Work};

/// Limits that keep a kernel's registers and parameters within any GPU's means.
const MAX_TASKS: usize = 96;
const MAX_ACCESSES: usize = 24;

/// How many of a task's users it tries to join.
const MAX_CANDIDATES: usize = 8;

/// How much more memory may be held across another step for the sake of a merge.
const SLACK_BYTES: usize = 1 << 20;

/// A reduction of no more points than this is over about as soon as it has been launched.
const SMALL_POINTS: usize = 1 << 16;

/// The groups, each after those that it needs. Each is sorted, and has several only if they are fusible.
pub(super) fn group(tasks: &Tasks, fuse: bool) -> Vec<Vec<TaskId>> {
    let mut fusion = Fusion::new(tasks);
    if fuse {
        fusion.attach_epilogues();
        fusion.join_users();
        fusion.join_producers_and_siblings();
        fusion.join_neighbours();
        fusion.join_small_reductions();
    }
    fusion.members.into_iter().filter(|group| !group.is_empty()).collect()
}

/// A group's position is the index of one of its tasks.
type Position = usize;

struct Fusion<'a> {
    tasks: &'a Tasks,
    users: Vec<Vec<TaskId>>,
    position: Vec<Position>,
    members: Vec<Vec<TaskId>>,
    /// How many steps that cannot fuse come before each position.
    steps_before: Vec<usize>,
}

impl<'a> Fusion<'a> {
    fn new(tasks: &'a Tasks) -> Self {
        let count = tasks.list.len();
        let mut users = vec![Vec::new(); count];
        let mut steps_before = Vec::new();
        let mut steps = 0;
        for (id, task) in tasks.list.iter().enumerate() {
            task.dependencies().for_each(|dependency| users[dependency].push(id));
            steps_before.push(steps);
            steps += usize::from(matches!(task.work, Work::Step(_)));
        }
        let members = (0..count).map(|id| vec![id]).collect();
        Self { tasks, users, position: (0..count).collect(), members, steps_before }
    }

    fn task(&self, id: TaskId) -> &'a Task {
        &self.tasks.list[id]
    }

    /// Keeps what is computed from a row's reduction with that reduction, so that it is at hand
    /// when the row is normalised.
    fn attach_epilogues(&mut self) {
        let mut is_row_value = vec![false; self.position.len()];
        for id in 0..self.position.len() {
            let task = self.task(id);
            let mut producers: Vec<_> =
                task.producers().filter(|&other| is_row_value[other]).collect();
            producers.sort_by_key(|&other| std::cmp::Reverse(self.position[other]));
            is_row_value[id] = match task.work {
                Work::ReduceRows { .. } => true,
                Work::Map(_) => producers
                    .into_iter()
                    .any(|other| self.task(other).len == task.len && self.merge(other, id)),
                _ => false,
            };
        }
    }

    /// Goes backwards, so that a chain reaches the place where it is used before it can be stored.
    fn join_users(&mut self) {
        for id in (0..self.position.len()).rev().filter(|&id| self.tasks.list[id].is_fusible()) {
            let mut users = self.users[id].clone();
            users.retain(|&user| self.task(user).producers().any(|producer| producer == id));
            users.sort_by_key(|&user| self.position[user]);
            for user in users.into_iter().take(MAX_CANDIDATES) {
                self.merge(id, user);
            }
        }
    }

    /// Retries each edge, and merges tasks that read the same elements so that they are read once.
    fn join_producers_and_siblings(&mut self) {
        let mut readers: HashMap<TaskId, Vec<TaskId>> = HashMap::new();
        for id in (0..self.position.len()).filter(|&id| self.tasks.list[id].is_fusible()) {
            for operand in &self.task(id).operands {
                let Some(producer) = operand.task() else { continue };
                self.merge(producer, id);
                if operand.layout.dims().all(|(_, stride)| stride != 0) {
                    let siblings = readers.entry(producer).or_default();
                    for &sibling in siblings.iter().rev().take(MAX_CANDIDATES) {
                        self.merge(sibling, id);
                    }
                    siblings.push(id);
                }
            }
        }
    }

    /// Saves launches by merging unrelated elementwise groups of one size with no step between them.
    fn join_neighbours(&mut self) {
        let mut latest: HashMap<(usize, usize), TaskId> = HashMap::new();
        for position in 0..self.members.len() {
            let Some(&first) = self.members[position].first() else { continue };
            let elementwise =
                |&id: &TaskId| matches!(self.task(id).work, Work::Map(_) | Work::Place(..));
            // Checks that store nothing stay apart: they then share one kernel, and so one launch.
            let stores = self.stored(&self.members[position]).next().is_some();
            if stores
                && self.members[position].iter().all(elementwise)
                && let Some(other) =
                    latest.insert((self.steps_before[position], self.task(first).len), first)
            {
                self.merge(other, first);
            }
        }
    }

    /// Saves launches by merging small reductions over like axes, such as those of a model's biases.
    fn join_small_reductions(&mut self) {
        let mut latest: HashMap<[Vec<usize>; 3], TaskId> = HashMap::new();
        for position in 0..self.members.len() {
            let members = &self.members[position];
            let is_small =
                |&id: &TaskId| self.task(id).is_fusible() && self.task(id).points() <= SMALL_POINTS;
            if members.iter().all(is_small)
                && let Some(domain) = Domain::of(self.tasks, members).filter(Domain::has_reduction)
                && let (first, parts) = (members[0], domain.parts())
                && let Some(other) = latest.insert(parts, first)
            {
                self.merge(other, first);
            }
        }
    }

    /// Merges the groups of two tasks if it can, and says whether they are now one.
    fn merge(&mut self, a: TaskId, b: TaskId) -> bool {
        let (a_at, b_at) = (self.position[a], self.position[b]);
        let (early, late) = (a_at.min(b_at), a_at.max(b_at));
        if early == late {
            return true;
        }
        let count = self.members[early].len() + self.members[late].len();
        if count > MAX_TASKS || !self.task(a).is_fusible() || !self.task(b).is_fusible() {
            return false;
        }
        let target = if self.can_hoist(late, early) {
            early
        } else if self.can_sink(early, late) {
            late
        } else {
            return false;
        };
        let mut merged = [&self.members[early][..], &self.members[late]].concat();
        merged.sort_unstable();
        if self.accesses(&merged) > MAX_ACCESSES || Domain::of(self.tasks, &merged).is_none() {
            return false;
        }
        merged.iter().for_each(|&member| self.position[member] = target);
        self.members[early].clear();
        self.members[late].clear();
        self.members[target] = merged;
        true
    }

    fn can_hoist(&self, group: Position, to: Position) -> bool {
        let mut needs = self.members[group].iter().flat_map(|&id| self.task(id).dependencies());
        needs.all(|need| {
            self.position[need] <= to || self.position[need] == group || self.task(need).is_source()
        })
    }

    fn can_sink(&self, group: Position, to: Position) -> bool {
        let members = &self.members[group];
        let mut users = members.iter().flat_map(|&id| &self.users[id]);
        if !users.all(|&user| self.position[user] >= to || self.position[user] == group) {
            return false;
        }
        if self.steps_before[group] == self.steps_before[to] {
            return true;
        }
        // Until the group runs, its operands are held in place of its results.
        let mut held: Vec<_> = members.iter().flat_map(|&id| self.task(id).producers()).collect();
        held.retain(|&id| self.position[id] != group && !self.task(id).is_source());
        held.sort_unstable();
        held.dedup();
        let bytes = |id: TaskId| self.task(id).bytes();
        let freed: usize = self.stored(members).map(bytes).sum();
        held.into_iter().map(bytes).sum::<usize>() <= freed + SLACK_BYTES
    }

    /// The members whose results would have to be in memory.
    fn stored(&self, members: &[TaskId]) -> impl Iterator<Item = TaskId> {
        members.iter().copied().filter(|&id| {
            let escapes = |user: &TaskId| {
                members.binary_search(user).is_err()
                    && self.task(*user).producers().any(|producer| producer == id)
            };
            let task = self.task(id);
            task.buffer.is_some()
                || matches!(task.work, Work::Place(..))
                || self.users[id].iter().any(escapes)
        })
    }

    /// The number of loads and stores.
    fn accesses(&self, members: &[TaskId]) -> usize {
        let mut loads = Vec::new();
        for operand in members.iter().flat_map(|&id| &self.task(id).operands) {
            let outside =
                matches!(operand.origin, Origin::Task(id) if members.binary_search(&id).is_err());
            if outside && !loads.contains(&operand) {
                loads.push(operand);
            }
        }
        loads.len() + self.stored(members).count()
    }
}
