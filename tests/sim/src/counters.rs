//! Counts of what a program asked of the device, kept for each host thread.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::sync::Lock;

/// How many of the latest launches are listed one by one.
const LISTED_LAUNCHES: usize = 4096;

macro_rules! counters {
    ($(#[$doc:meta])* $name:ident { $($field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default)]
        pub struct $name {
            $(pub $field: u64,)*
        }

        impl $name {
            fn fields(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($field), self.$field),)*].into_iter()
            }
        }

        impl std::ops::AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }
    };
}

counters! {
    /// Calls and the operations they led to. Those inside a graph count at each of its launches.
    Calls {
        kernel_launches,
        cublas_calls,
        graph_launches,
        direct_operations,
        copies_to_device,
        copies_to_host,
        copies_on_device,
        bytes_to_device,
        bytes_to_host,
        memsets,
        synchronizations,
        allocations,
        host_allocations,
        module_loads,
    }
}

counters! {
    /// What kernels did.
    Traffic {
        warp_instructions,
        bytes_read,
        bytes_written,
        distinct_bytes_read,
        sectors_read,
        sectors_written,
        bytes_fetched,
        sectors_fetched,
        bank_conflicts,
    }
}

pub struct LaunchRecord {
    pub kernel: Arc<str>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub traffic: Traffic,
}

#[derive(Default)]
pub struct Counters {
    pub calls: Calls,
    traffic: Traffic,
    launches: VecDeque<LaunchRecord>,
}

impl Counters {
    pub fn record(&mut self, launch: LaunchRecord) {
        self.calls.kernel_launches += 1;
        self.traffic += launch.traffic;
        if self.launches.len() == LISTED_LAUNCHES {
            self.launches.pop_front();
        }
        self.launches.push_back(launch);
    }

    pub fn totals(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        self.calls.fields().chain(self.traffic.fields())
    }

    pub fn to_json(&self) -> String {
        fn members(fields: impl Iterator<Item = (&'static str, u64)>) -> String {
            let members: Vec<_> =
                fields.map(|(name, value)| format!("{name:?}: {value}")).collect();
            members.join(", ")
        }
        // PTX identifiers need no escaping.
        let launch = |LaunchRecord { kernel, grid, block, traffic }: &LaunchRecord| {
            let traffic = members(traffic.fields());
            format!(r#"{{"kernel": "{kernel}", "grid": {grid:?}, "block": {block:?}, {traffic}}}"#)
        };
        let launches: Vec<_> = self.launches.iter().map(launch).collect();
        format!(r#"{{{}, "launches": [{}]}}"#, members(self.totals()), launches.join(", "))
    }
}

/// The counters of one host thread. Work carries those of the thread that enqueued it, as another
/// thread may be the one that runs it.
pub type Account = Arc<Lock<Counters>>;

/// The calling thread's account.
pub fn account() -> Account {
    thread_local!(static ACCOUNT: Account = Account::default());
    // Destructors of other thread-local values may call the driver after this one is gone.
    ACCOUNT.try_with(Arc::clone).unwrap_or_default()
}
