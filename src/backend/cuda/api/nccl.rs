//! NCCL, on a stream of its own.
//!
//! That stream waits for the store's, and never the other way round: the host waits for it by
//! polling, so a dead rank cannot block a call that has no timeout.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, iter, ptr, thread};

use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::event::Event;
use super::library::{self, Status};
use super::{Allocation, Device, Stream, search};
use crate::array::{Array, DType, TensorType};
use crate::backend::collective::{ProcessGroup, Transport, timed_out};
use crate::error::{Result, error};

const FILE: &str = "libnccl.so.2";

/// Of `ncclRedOp_t`.
const SUM: c_int = 0;
const MIN: c_int = 3;

/// Room for a vote.
const WORDS_BYTES: usize = 256;
/// A wait that has lasted this long sleeps between its looks.
const BUSY_WAIT: Duration = Duration::from_millis(500);
const SLEEP: Duration = Duration::from_millis(1);

/// `ncclUniqueId`: 128 opaque bytes.
#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// The start of an id, which NCCL calls its magic. Rank 0 turns away a rank whose magic differs.
const MAGIC: [u8; 8] = *b"pergrad.";

/// Makes an id from an address the same on every rank. `again` is a second id for that address.
///
/// Before 2.22, NCCL draws a random magic even for an address, so the ranks would never meet. Two
/// ids of such a release differ in their magic alone, and every rank sets it to the same constant.
fn without_random_magic(mut id: UniqueId, again: UniqueId) -> UniqueId {
    let (magic, rest) = id.0.split_at_mut(MAGIC.len());
    if again.0.ends_with(rest) && !again.0.starts_with(magic) {
        magic.copy_from_slice(&MAGIC);
    }
    id
}

/// `ncclComm_t`
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Communicator(*mut c_void);

// SAFETY: a communicator may be used from any thread, by one at a time.
unsafe impl Send for Communicator {}

struct Functions {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> Status,
    all_reduce:
        unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Communicator, CUstream) -> Status,
    async_error: unsafe extern "C" fn(Communicator, *mut Status) -> Status,
    abort: unsafe extern "C" fn(Communicator) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Functions {
    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Functions>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        let variable = |name: &str| env::var_os(name);
        let chosen = search::paths(variable("PERGRAD_CUDA_PATH"));
        let folders = (chosen.into_iter())
            .chain(library::loader_folders())
            .chain([PathBuf::new()])
            .chain(iter::once_with(|| search::folders(variable)).flatten());
        let mut error = error!(DeviceUnavailable, "several GPUs need NCCL, and none was found");
        for path in folders.map(|folder| folder.join(FILE)) {
            let Some(opened) = library::open(&path, None) else { continue };
            match opened.and_then(|opened| library::keep(opened, Self::of)) {
                Ok(functions) => return Ok(functions),
                Err(problem) => error = error.detail(format_args!("{}: {problem}", path.display())),
            }
        }
        Err(error.help(format_args!(
            "run `pip install nvidia-nccl-cu13` (or `-cu12`) or `conda install -c conda-forge \
             nccl`,\n      or set PERGRAD_CUDA_PATH to the folder that holds {FILE}"
        )))
    }

    fn of(library: &'static Library) -> Result<Self, libloading::Error> {
        // SAFETY: these are the signatures in `nccl.h`, and the library is never closed.
        unsafe {
            Ok(Self {
                unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                all_reduce: *library.get("ncclAllReduce")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
                abort: *library.get("ncclCommAbort")?,
                error_string: *library.get("ncclGetErrorString")?,
            })
        }
    }

    fn check(&self, action: &str, status: Status) -> Result<()> {
        if status.result().is_ok() {
            return Ok(());
        }
        // SAFETY: NCCL has a static string for every number.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(error!(ProcessGroup, "NCCL could not {action}: {text}").help(
            "each rank needs a GPU of its own, and all must be alive; NCCL_DEBUG=WARN tells more",
        ))
    }

    fn new_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a live id.
        self.check("name the group", unsafe { (self.unique_id)(&mut id) })?;
        Ok(id)
    }

    /// The id under which the ranks meet. Each makes it from `NCCL_COMM_ID`, the address that rank 0
    /// listens at, if that is set. Otherwise MPI carries rank 0's to the others.
    fn shared_id(&self, group: &ProcessGroup) -> Result<UniqueId> {
        if env::var_os("NCCL_COMM_ID").is_some() {
            return Ok(without_random_magic(self.new_id()?, self.new_id()?));
        }
        let mut words = [i64::MAX; 16];
        if group.rank() == 0 {
            words = bytemuck::cast(self.new_id()?.0);
        }
        let mut mpi = group.mpi_for_gpus().map_err(|error| {
            error.help(
                "or, with no MPI, set NCCL_COMM_ID to rank 0's host and a free port: node0:29600",
            )
        })?;
        mpi.least(&mut words)?;
        Ok(UniqueId(bytemuck::cast(words)))
    }

    /// `ncclCommInitRank` waits for every rank with no timeout, so it gets a thread that can be left.
    fn join(&'static self, device: &'static Device, group: &ProcessGroup) -> Result<Communicator> {
        let timeout = group.timeout()?;
        device.bind()?;
        let id = self.shared_id(group)?;
        let (rank, size) = (group.rank() as c_int, group.size() as c_int);
        let join = move || -> Result<Communicator> {
            device.bind()?;
            let mut communicator = Communicator(ptr::null_mut());
            // SAFETY: the GPU's context is current, and the pointer is to a live handle.
            let status = unsafe { (self.init_rank)(&mut communicator, size, id, rank) };
            self.check("join the ranks", status).map(|()| communicator)
        };
        let (reply, answer) = mpsc::channel();
        thread::Builder::new()
            .spawn(move || drop(reply.send(join())))
            .map_err(|cause| error!(Io, "cannot start a thread for NCCL: {cause}"))?;
        answer.recv_timeout(timeout).map_err(|_| timed_out(timeout))?
    }
}

/// Reduces device memory.
pub struct Nccl {
    api: &'static Functions,
    /// `None` once it has been aborted.
    communicator: Option<Communicator>,
    group: ProcessGroup,
    stream: Stream,
    /// Marks the end of the store's work so far.
    operands_ready: Event,
    words: Allocation,
}

impl Nccl {
    /// Meets the other ranks.
    ///
    /// # Safety
    /// `compute`, the stream whose results are to be summed, must outlive this.
    pub unsafe fn new(compute: &Stream, group: &ProcessGroup) -> Result<Self> {
        let api = Functions::get()?;
        let device = compute.device;
        Ok(Self {
            api,
            group: group.clone(),
            stream: Stream::new(device)?,
            // SAFETY: the caller vouches for the stream.
            operands_ready: unsafe { Event::new(compute) }?,
            words: Allocation::new(device, WORDS_BYTES, "the votes of the ranks")?,
            communicator: Some(api.join(device, group)?),
        })
    }

    fn communicator(&self) -> Communicator {
        self.communicator.expect("no call follows one that has failed")
    }

    /// # Safety
    /// As for [`Transport::start`].
    unsafe fn queue(&self, address: u64, ty: &TensorType, operation: c_int) -> Result<()> {
        // Of `ncclDataType_t`.
        let datatype = match ty.dtype {
            DType::I64 => 4,
            DType::F32 => 7,
            DType::F64 => 8,
            other => unreachable!("{other} is widened before an all-reduce"),
        };
        let _exclusive = self.stream.device.exclusive()?;
        let (communicator, stream) = (self.communicator(), self.stream.handle);
        // SAFETY: the caller vouches for the memory, and equal addresses mean "in place".
        let status = unsafe {
            (self.api.all_reduce)(
                address,
                address,
                ty.len(),
                datatype,
                operation,
                communicator,
                stream,
            )
        };
        self.api.check("start an all-reduce", status)
    }

    fn poll(&self) -> Result<()> {
        let timeout = self.group.timeout()?;
        let start = Instant::now();
        loop {
            // Asked first, as an all-reduce that has failed may leave the stream idle too.
            let is_idle = self.stream.is_idle()?;
            let mut state = Status(0);
            // SAFETY: the communicator is alive, and the pointer is to a live status.
            let status = unsafe { (self.api.async_error)(self.communicator(), &mut state) };
            self.api.check("report its state", status)?;
            self.api.check("finish an all-reduce", state)?;
            if is_idle {
                return Ok(());
            }
            match start.elapsed() {
                waited if waited > timeout => return Err(timed_out(timeout)),
                waited if waited > BUSY_WAIT => thread::sleep(SLEEP),
                _ => thread::yield_now(),
            }
        }
    }

    /// Stops NCCL's kernels at a failure, as the memory that they use is about to be freed.
    fn watch(&mut self, result: Result<()>) -> Result<()> {
        if result.is_err() {
            self.abort();
            self.group.give_up();
        }
        result
    }

    /// `ncclCommDestroy` could wait for a rank that is gone, so this ends a healthy communicator too.
    fn abort(&mut self) {
        if let Some(communicator) = self.communicator.take() {
            let _exclusive = self.stream.device.exclusive();
            // SAFETY: this owned the communicator, and has forgotten it.
            unsafe { (self.api.abort)(communicator) };
        }
    }
}

impl Transport for Nccl {
    unsafe fn start(&mut self, address: u64, ty: &TensorType) -> Result<()> {
        let ordered = self.operands_ready.hold_up(&self.stream);
        // SAFETY: the caller vouches for the memory.
        let queued = ordered.and_then(|()| unsafe { self.queue(address, ty, SUM) });
        self.watch(queued)
    }

    fn wait(&mut self) -> Result<()> {
        self.watch(self.poll())
    }

    fn sum_zeros(&mut self, ty: &TensorType) -> Result<()> {
        let zeros = Allocation::new(self.stream.device, ty.bytes(), "an all-reduce")?;
        self.stream.write(zeros.address, Array::zeros(ty.dtype, &ty.shape)?.bytes())?;
        // SAFETY: the memory is kept until the all-reduce has ended or been aborted.
        let summed = unsafe { self.queue(zeros.address, ty, SUM) }.and_then(|()| self.poll());
        self.watch(summed)
    }

    fn least(&mut self, words: &mut [i64]) -> Result<()> {
        assert!(size_of_val(words) <= WORDS_BYTES);
        let address = self.words.address;
        let ty = TensorType::new(DType::I64, [words.len()]);
        self.stream.write(address, bytemuck::cast_slice(words))?;
        // SAFETY: the memory lasts as long as the communicator.
        let reduced = unsafe { self.queue(address, &ty, MIN) }.and_then(|()| self.poll());
        self.watch(reduced)?;
        self.stream.read(address, bytemuck::cast_slice_mut(words))
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        self.abort();
    }
}

#[cfg(test)]
mod tests {
    use super::{UniqueId, without_random_magic};

    fn id(magic: u8, address: u8) -> UniqueId {
        let mut bytes = [address; 128];
        bytes[..8].fill(magic);
        UniqueId(bytes)
    }

    #[test]
    fn only_a_random_magic_is_replaced() {
        let first_rank = without_random_magic(id(1, 9), id(2, 9)).0;
        let second_rank = without_random_magic(id(3, 9), id(4, 9)).0;
        assert_eq!(first_rank, second_rank);
        assert_eq!(first_rank[8..], [9; 120]);

        // A constant magic, as from 2.22 on, and then ids of some other layout.
        assert_eq!(without_random_magic(id(1, 9), id(1, 9)).0, id(1, 9).0);
        assert_eq!(without_random_magic(id(1, 9), id(2, 8)).0, id(1, 9).0);
    }
}
