//! A reliable queue pair, and the operations that it holds.
//!
//! An operation leaves `posted` only once a completion covers it, or the pair has been destroyed.
#![allow(unsafe_code, reason = "hands memory to the device")]

use std::collections::VecDeque;
use std::ptr;
use std::sync::Weak;

use smallvec::SmallVec;

use super::abi::{self, QpAttr, QpCap, QpInitAttr, Wc};
use super::cm::Id;
use super::cq::Cq;
use super::error::check;
use super::operation::{Limits, Operation};
use super::raw::Raw;
use super::request::Owner;
use super::window::Window;
use super::{Completion, Domain, Error, Request};

const MAX_BUFFERS: u32 = 8;
/// A long batch also signals after this many bytes, so that its progress shows before the timeout.
const SIGNAL_EVERY: usize = 8 << 20;
/// Marks the identifiers of receives.
const RECEIVE: u64 = 1 << 63;

/// The send queue or the receive queue.
#[derive(Default)]
struct WorkQueue {
    waiting: VecDeque<Operation>,
    posted: VecDeque<Operation>,
    /// How many operations have left `posted`, which is also the number of its first.
    finished: u64,
}

#[derive(Default)]
pub(super) struct Done {
    pub users: VecDeque<Completion>,
    pub readers: VecDeque<Completion>,
    #[cfg(feature = "tokio")]
    pub tasks: VecDeque<Completion>,
    /// The user's requests that are still waiting or posted.
    pub unfinished: usize,
    /// How many of `users` are SENDs or WRITEs that have failed.
    pub losses: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct SendCounts {
    pub finished: u64,
    /// The sends that are posted or waiting to be posted.
    pub pending: usize,
}

impl SendCounts {
    /// What `finished` will be once all that is pending now is done.
    pub fn end(self) -> u64 {
        self.finished + self.pending as u64
    }
}

pub(super) struct QueuePair {
    /// `None` once it has been destroyed, or given up on.
    raw: Option<Raw<abi::Qp>>,
    pub cq: Cq,
    pub id: Id,
    pub limits: Limits,
    pub done: Done,
    pub windows: Vec<Weak<Window>>,
    /// How many sends will have finished once the program's SENDs and WRITEs are all done.
    pub end_of_writes: u64,
    sends: WorkQueue,
    receives: WorkQueue,
}

impl Done {
    fn add(&mut self, owner: Owner, completion: Completion) {
        match owner {
            Owner::User => {
                self.unfinished -= 1;
                self.losses += usize::from(completion.loss().is_some());
                self.users.push_back(completion);
            }
            Owner::Reader => self.readers.push_back(completion),
            #[cfg(feature = "tokio")]
            Owner::Task => self.tasks.push_back(completion),
            Owner::Connection => {}
        }
    }

    fn finish(&mut self, operation: Operation, result: Result<usize, Error>) {
        self.add(operation.request.owner, operation.finish(result));
    }
}

impl QueuePair {
    pub fn new(id: Id, domain: &Domain, depth: usize) -> Result<Self, Error> {
        let device = &domain.pd().device;
        let depth = depth.min(device.limits.max_qp_wr.min(device.limits.max_cqe / 2).min(4096) as usize);
        let (cq, buffers) = (Cq::new(domain, 2 * depth)?, device.limits.max_sge.min(MAX_BUFFERS));
        let message = device.port(id.fields().port_num)?.max_msg_sz.min(1 << 31) as usize;
        let cap = QpCap {
            max_send_wr: depth as u32,
            max_recv_wr: depth as u32,
            max_send_sge: buffers,
            max_recv_sge: buffers,
            max_inline_data: 0,
        };
        let mut settings = QpInitAttr {
            send_cq: cq.raw.0,
            recv_cq: cq.raw.0,
            cap,
            qp_type: abi::IBV_QPT_RC,
            ..QpInitAttr::default()
        };
        // SAFETY: the identifier is on the domain's device, and the completion queue outlives the pair.
        let code = unsafe { (device.libraries.cm.create_qp)(id.raw.0, domain.as_raw(), &raw mut settings) };
        check(code, "create a queue pair")?;
        let read_buffers = device.limits.max_sge_rd.clamp(1, buffers.max(1)) as usize;
        let limits = Limits { depth, buffers: buffers as usize, read_buffers, message, may_read: true };
        let (done, windows, sends, receives) = Default::default();
        Ok(Self {
            raw: Some(Raw(id.fields().qp)),
            cq,
            id,
            limits,
            done,
            windows,
            end_of_writes: 0,
            sends,
            receives,
        })
    }

    pub fn as_raw(&self) -> *mut abi::Qp {
        self.raw.map_or(ptr::null_mut(), |raw| raw.0)
    }

    fn modify(&self, mut settings: QpAttr, mask: u32) {
        // SAFETY: the pair and the settings are live.
        self.raw.map(|raw| unsafe { (self.id.libraries.verbs.modify_qp)(raw.0, &raw mut settings, mask) });
    }

    /// A message that finds no receive is tried again after 0.64 ms, rather than 655 ms.
    pub fn shorten_receive_retries(&self) {
        self.modify(QpAttr { min_rnr_timer: 12, ..QpAttr::default() }, abi::IBV_QP_MIN_RNR_TIMER);
    }

    pub fn send_counts(&self) -> SendCounts {
        SendCounts {
            finished: self.sends.finished,
            pending: self.sends.posted.len() + self.sends.waiting.len(),
        }
    }

    pub fn push(&mut self, request: Request, failure: Option<Error>) {
        let (owner, is_receive) = (request.owner, request.is_receive());
        self.done.unfinished += usize::from(owner == Owner::User);
        let checked = match failure {
            Some(error) => Err(Box::new((request, error))),
            None => Operation::new(request, &self.cq.domain, &self.limits),
        };
        match checked.map_err(|refused| *refused) {
            Ok(operation) if is_receive => self.receives.waiting.push_back(operation),
            Ok(operation) => {
                if operation.request.is_user_write() {
                    self.end_of_writes = self.send_counts().end() + 1;
                }
                self.sends.waiting.push_back(operation);
            }
            Err((request, error)) => self.done.add(owner, request.finish(Err(error))),
        }
    }

    /// Posts what has room, in one call for each queue. After an error the pair must be closed.
    pub fn post(&mut self, may_send: bool) -> Result<(), Error> {
        let (Some(raw), domain, depth) = (self.raw, &self.cq.domain, self.limits.depth) else {
            return Ok(());
        };
        let table = domain.pd().device.table();
        let old = self.receives.posted.len();
        if old < depth && !self.receives.waiting.is_empty() {
            let queue = &mut self.receives;
            queue.posted.extend(queue.waiting.drain(..queue.waiting.len().min(depth - old)));
            let numbered = queue.posted.range(old..).zip(queue.finished + old as u64..);
            let mut wrs: SmallVec<[_; 8]> =
                numbered.map(|(operation, number)| operation.recv_wr(number | RECEIVE)).collect();
            let (first, post) = (wrs.as_mut_ptr(), table.post_recv.expect("every driver receives"));
            // SAFETY: the work requests are live during the call, and `posted` holds their memory.
            let code = unsafe {
                (1..wrs.len()).for_each(|next| (*first.add(next - 1)).next = first.add(next));
                post(raw.0, first, &mut ptr::null_mut())
            };
            check(code, "post a receive")?;
        }
        let (old, queue) = (self.sends.posted.len(), &mut self.sends);
        while may_send
            && queue.posted.len() < depth
            && let Some(mut operation) = queue.waiting.pop_front()
        {
            // A failure here ends the connection. Failing only this operation would let later ones
            // overtake it.
            let opened = operation.register_read_sinks(domain);
            queue.posted.push_back(operation);
            opened?;
        }
        if queue.posted.len() == old {
            return Ok(());
        }
        let (mut unsignalled, last) = (0, queue.finished + queue.posted.len() as u64 - 1);
        let make_wr = |(operation, number): (&Operation, u64)| {
            unsignalled += operation.len;
            let is_signalled =
                operation.request.is_signalled || number == last || unsignalled >= SIGNAL_EVERY;
            unsignalled *= usize::from(!is_signalled);
            operation.send_wr(number, is_signalled)
        };
        let mut wrs: SmallVec<[_; 8]> =
            queue.posted.range(old..).zip(queue.finished + old as u64..).map(make_wr).collect();
        let (first, post) = (wrs.as_mut_ptr(), table.post_send.expect("every driver sends"));
        // SAFETY: the work requests are live during the call, and `posted` holds their memory.
        let code = unsafe {
            (1..wrs.len()).for_each(|next| (*first.add(next - 1)).next = first.add(next));
            post(raw.0, first, &mut ptr::null_mut())
        };
        check(code, "post an operation")
    }

    /// Takes completions up to the first failure, after which the pair must be closed.
    pub fn reap(&mut self) -> Result<(), Error> {
        let mut room = [Wc::default(); 16];
        while self.raw.is_some() {
            let found = self.cq.poll(&mut room)?;
            // A receive that succeeded may follow a send that failed, and one real error explains many flushes.
            let statuses = found.iter().filter_map(|found| (!self.complete(found)).then_some(found.status));
            if let Some(status) = statuses.min_by_key(|&status| status == abi::IBV_WC_WR_FLUSH_ERR) {
                return Err(self.cq.explain(status, self.id.addresses()[1]));
            } else if found.len() < room.len() {
                break;
            }
        }
        Ok(())
    }

    /// Handles one work completion, and returns whether it was a success.
    fn complete(&mut self, found: &Wc) -> bool {
        let (is_receive, is_success) = (found.wr_id & RECEIVE != 0, found.status == abi::IBV_WC_SUCCESS);
        if !is_success {
            // The device may still be draining, so the memory stays here until the pair is destroyed.
            return false;
        }
        let queue = if is_receive { &mut self.receives } else { &mut self.sends };
        // A queue finishes in order, so a completion also covers the silent operations before it.
        while queue.finished <= found.wr_id & !RECEIVE
            && let Some(operation) = queue.posted.pop_front()
        {
            queue.finished += 1;
            let (owner, is_write) =
                (operation.request.owner, is_receive && found.opcode == abi::IBV_WC_RECV_RDMA_WITH_IMM);
            let len = if is_receive { found.byte_len as usize } else { operation.len };
            let immediate = (is_receive && found.wc_flags & abi::IBV_WC_WITH_IMM != 0)
                .then_some(u32::from_be(found.imm_data));
            self.done.add(owner, Completion { immediate, is_write, ..operation.finish(Ok(len)) });
        }
        true
    }

    /// Destroys the pair, and fails all that it still holds. If the device will not let go, or this
    /// is a forked child, the memory that the device may have is leaked.
    pub fn close(&mut self, error: &Error) {
        let Some(raw) = self.raw else { return };
        let is_gone = !self.id.libraries.is_forked() && {
            self.modify(QpAttr { qp_state: abi::IBV_QPS_ERR, ..QpAttr::default() }, abi::IBV_QP_STATE);
            self.id.disconnect();
            // Deliver the completions that succeeded before the connection ended.
            while self.reap().is_err_and(|error| error.kind() == super::ErrorKind::Disconnected) {}
            self.windows
                .drain(..)
                .filter_map(|window| window.upgrade())
                .for_each(|window| _ = window.close());
            // SAFETY: the pair is ours, and neither we nor the identifier use it again. Unlike
            // `rdma_destroy_qp`, this call says whether it worked.
            unsafe {
                (*self.id.raw.0).qp = ptr::null_mut();
                (self.id.libraries.verbs.destroy_qp)(raw.0) == 0
            }
        };
        self.raw = None;
        if !is_gone {
            self.sends
                .posted
                .iter_mut()
                .chain(&mut self.receives.posted)
                .for_each(|operation| operation.request.leak_memory());
        }
        for queue in [&mut self.sends, &mut self.receives] {
            for operation in queue.posted.drain(..).chain(queue.waiting.drain(..)) {
                queue.finished += 1;
                self.done.finish(operation, Err(error.clone()));
            }
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.close(&Error::told(super::ErrorKind::Disconnected, "the connection was dropped"));
    }
}
