//! NCCL's communicators and its all-reduce.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::sync::OnceLock;

use super::{Out, Status, resolve, run};
use crate::collective::{AllReduce, COMMUNICATORS, Communicator, Element, Operation};
use crate::error::{Code, Result, ensure};
use crate::memory;
use crate::runtime::context::Context;
use crate::runtime::work::Work;
use crate::sync::{Handle, Lock};

// Of `ncclResult_t`.
const SUCCESS: Status = 0;
const UNHANDLED_CUDA_ERROR: Status = 1;
const SYSTEM_ERROR: Status = 2;
const INVALID_ARGUMENT: Status = 4;
const INVALID_USAGE: Status = 5;
const REMOTE_ERROR: Status = 6;

/// `ncclUniqueId`
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
struct UniqueId {
    /// Random. Only ranks that have the same one meet.
    magic: [u8; 8],
    /// Stands for rank 0's address. It is one word over and over, so that damage anywhere shows.
    root: [[u8; 8]; 15],
}

fn entry(body: impl FnOnce() -> Result) -> Status {
    match run(body).map_err(|error| error.code) {
        Ok(()) => SUCCESS,
        Err(Code::InvalidValue | Code::InvalidHandle | Code::IllegalAddress) => INVALID_ARGUMENT,
        Err(Code::IllegalState) => INVALID_USAGE,
        Err(Code::Unknown) => SYSTEM_ERROR,
        Err(_) => UNHANDLED_CUDA_ERROR,
    }
}

/// With `NCCL_COMM_ID`, only the magic differs from call to call, as in releases before 2.22. Nothing
/// listens at that address.
#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Status {
    entry(|| {
        let magic = RandomState::new().hash_one(std::process::id()) | 1;
        let root = address_hash().unwrap_or(magic);
        id.set(UniqueId { magic: magic.to_ne_bytes(), root: [root.to_ne_bytes(); 15] })
    })
}

/// The same in every process that has the same `NCCL_COMM_ID`. It is never zero.
fn address_hash() -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    std::env::var_os("NCCL_COMM_ID")?.hash(&mut hasher);
    Some(hasher.finish() | 1)
}

/// Like the real call, this waits for ever for a rank whose id has another magic.
#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(handle: Out<Handle>, size: i32, id: UniqueId, rank: i32) -> Status {
    /// An address serves one communicator after another, so each rank counts its uses of an id.
    static USES: Lock<BTreeMap<(UniqueId, i32), usize>> = Lock::new(BTreeMap::new());
    entry(|| {
        ensure!((0..size).contains(&rank), InvalidValue, "there is no rank {rank} of {size}");
        let magic = u64::from_ne_bytes(id.magic);
        let root = address_hash().unwrap_or(magic);
        let is_genuine = root != 0 && id.root == [root.to_ne_bytes(); 15];
        ensure!(is_genuine, InvalidValue, "the id is not one from ncclGetUniqueId");
        let uses = *USES.lock().entry((id, rank)).and_modify(|uses| *uses += 1).or_default();
        let name = format!("{root:016x}-{magic:016x}-{uses}");
        let owner = Context::current()?.owner;
        let communicator = Communicator::join(&name, rank as usize, size as usize, owner)?;
        handle.set(COMMUNICATORS.insert(communicator))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    source: u64,
    target: u64,
    count: usize,
    datatype: i32,
    operation: i32,
    communicator: Handle,
    stream: Handle,
) -> Status {
    entry(|| {
        let communicator = COMMUNICATORS.get(communicator)?;
        let (context, stream) = resolve(stream)?;
        let owner = communicator.owner;
        ensure!(stream.owner == owner, InvalidValue, "the stream is not on the communicator's GPU");
        stream.forbid_in_capture("a simulated all-reduce")?;
        let element = Element::new(datatype)?;
        let operation = Operation::new(operation)?;
        let bytes = count.saturating_mul(element.size());
        for address in [source, target] {
            memory::find_for(owner, address, bytes)?;
            let is_aligned = address.is_multiple_of(element.size() as u64);
            ensure!(is_aligned, InvalidValue, "{address:#x} is not aligned for {element:?}");
        }
        let is_apart = source.abs_diff(target) >= bytes as u64;
        ensure!(source == target || is_apart, InvalidValue, "the buffers overlap in part");
        let all_reduce = AllReduce {
            number: communicator.next_number(),
            communicator,
            source,
            target,
            count,
            element,
            operation,
            posted: OnceLock::new(),
        };
        stream.submit(&context, Work::AllReduce(all_reduce))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(communicator: Handle, state: Out<Status>) -> Status {
    entry(|| {
        let has_lost_rank = COMMUNICATORS.get(communicator)?.has_lost_rank();
        state.set(if has_lost_rank { REMOTE_ERROR } else { SUCCESS })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(communicator: Handle) -> Status {
    entry(|| COMMUNICATORS.remove(communicator)?.abort())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    let text: &CStr = match status {
        SUCCESS => c"no error",
        UNHANDLED_CUDA_ERROR => c"unhandled cuda error",
        SYSTEM_ERROR => c"unhandled system error",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        _ => c"unknown result code",
    };
    text.as_ptr()
}
