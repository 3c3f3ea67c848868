//! The pool of DC initiators that a reader's peers share.
#![allow(unsafe_code, reason = "posts READs through libmlx5")]

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::initiator_pool::InitiatorPool;
use super::port::{DcPath, DcQp, Port};
use super::target::DcAddress;
use crate::rdma::abi::{self, DcInitAttr, QpAttr, QpCap, QpInitAttrEx, Wc};
use crate::rdma::cq::Cq;
use crate::rdma::error::{check, made};
use crate::rdma::raw::Raw;
use crate::rdma::request::{Memory, Verb};
use crate::rdma::{Completion, Connection, Domain, Error, ErrorKind, Request};

const MAX_INITIATORS: usize = 64;

struct AddressHandle {
    handle: Raw<std::ffi::c_void>,
    target: DcAddress,
    domain: Domain,
}

/// A shared address handle for one DC target.
#[derive(Clone)]
pub(in crate::rdma) struct Route(Arc<AddressHandle>);

struct Work {
    peer: usize,
    route: Route,
    read: Request,
    started: Instant,
}

pub(in crate::rdma) struct Initiators {
    pool: InitiatorPool<DcQp, Work>,
    done: BTreeMap<usize, VecDeque<Completion>>,
    cq: Cq,
    port: Port,
    timeout: Duration,
}

impl Initiators {
    /// Initiators are made on demand, so there are more than the window only while peers have stalled.
    pub fn new(connection: &Connection, path: DcPath) -> Result<Self, Error> {
        let port = Port::of(connection, path)?;
        let (pool, cq) = (InitiatorPool::new(MAX_INITIATORS), Cq::new(&port.domain, 2 * MAX_INITIATORS)?);
        Ok(Self { pool, done: BTreeMap::new(), cq, port, timeout: connection.timeout() })
    }

    pub fn route(&self, connection: &Connection, target: DcAddress, path: DcPath) -> Result<Route, Error> {
        let (domain, mut attr) = (self.port.domain.clone(), self.port.ah_attr_for(target.gid, target.lid));
        domain.pd().device.libraries.check_process()?;
        if !Arc::ptr_eq(connection.domain().pd(), domain.pd())
            || connection.with_id(|id| id.fields().port_num) != self.port.number
            || path != self.port.path
        {
            return Err(Error::invalid(
                "add a DC peer",
                "it has another port, endpoint or path than the first; use a reader for each",
            ));
        }
        // SAFETY: the domain and the address are live.
        let handle = made(
            unsafe { (domain.pd().device.libraries.verbs.create_ah)(domain.as_raw(), &raw mut attr) },
            "find a DC target",
        )?;
        Ok(Route(Arc::new(AddressHandle { handle, target, domain })))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.cq.as_fd()
    }

    pub fn push(&mut self, peer: usize, route: &Route, read: Request) {
        self.pool.push(Work { peer, route: route.clone(), read, started: Instant::now() });
    }

    pub fn take(&mut self, peer: usize) -> Option<Completion> {
        self.done.get_mut(&peer)?.pop_front()
    }

    pub fn cancel(&mut self, peer: usize, error: &Error) {
        self.abandon(error, |_, work| work.peer == peer);
    }

    fn finish(&mut self, work: Work, result: Result<usize, Error>) {
        self.done.entry(work.peer).or_default().push_back(work.read.finish(result));
    }

    fn abandon(&mut self, error: &Error, is_lost: impl Fn(Option<u64>, &Work) -> bool) {
        for (initiator, mut work) in self.pool.abandon(is_lost) {
            if initiator.is_some_and(|mut initiator| !initiator.destroy()) {
                work.read.leak_memory();
            }
            self.finish(work, Err(error.clone()));
        }
    }

    /// Collects what is done.
    pub fn drive(&mut self, prepares_to_sleep: bool) {
        if let Err(error) = self.try_drive(prepares_to_sleep) {
            self.abandon(&error, |_, _| true);
        }
    }

    fn try_drive(&mut self, prepares_to_sleep: bool) -> Result<(), Error> {
        self.port.domain.pd().device.libraries.check_process()?;
        prepares_to_sleep.then(|| self.cq.arm()).transpose()?;
        // The clock comes first, so that a pause of this thread's is not held against a target that answered during it.
        let (now, timeout) = (Instant::now(), self.timeout);
        for found in self.cq.poll(&mut [Wc::default(); MAX_INITIATORS])? {
            if found.status != abi::IBV_WC_SUCCESS {
                self.abandon(&self.cq.explain(found.status, "a DC target"), |ticket, _| {
                    ticket == Some(found.wr_id)
                });
            } else if let Some(work) = self.pool.succeed(found.wr_id) {
                let len =
                    if let Memory::Part(_, part) = &work.read.memory { part.length as usize } else { 0 };
                self.finish(work, Ok(len));
            }
        }
        static LATE: std::sync::LazyLock<Error> = std::sync::LazyLock::new(|| {
            Error::new(ErrorKind::TimedOut, "read from a DC target", "it has stopped answering")
        });
        self.abandon(&LATE, |ticket, work| ticket.is_some() && now - work.started >= timeout);
        Ok(())
    }

    /// Posts each waiting READ for which an initiator is free.
    pub fn submit(&mut self) {
        while let Some(assigned) = self.pool.assign(|| new_initiator(&self.port, &self.cq)) {
            match assigned
                .map(|(ticket, (initiator, work))| (ticket, post(&self.port, initiator, ticket, work)))
            {
                Ok((_, Ok(()))) => {}
                Ok((failed, Err(error))) => self.abandon(&error, |ticket, _| ticket == Some(failed)),
                Err((work, error)) => self.finish(work, Err(error)),
            }
        }
    }
}

fn new_initiator(port: &Port, cq: &Cq) -> Result<DcQp, Error> {
    port.domain.pd().device.libraries.check_process()?;
    let basics = QpInitAttrEx {
        cap: QpCap { max_send_wr: 1, max_send_sge: 1, ..QpCap::default() },
        comp_mask: abi::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        send_ops_flags: abi::IBV_QP_EX_WITH_RDMA_READ.into(),
        ..QpInitAttrEx::default()
    };
    let sending = QpAttr {
        qp_state: abi::IBV_QPS_RTS,
        timeout: 14,
        retry_cnt: 7,
        rnr_retry: 7,
        max_rd_atomic: 1,
        ..QpAttr::default()
    };
    let mask = abi::IBV_QP_TIMEOUT
        | abi::IBV_QP_RETRY_CNT
        | abi::IBV_QP_RNR_RETRY
        | abi::IBV_QP_SQ_PSN
        | abi::IBV_QP_MAX_QP_RD_ATOMIC;
    let dc = DcInitAttr { dc_type: abi::MLX5DV_DCTYPE_DCI, ..DcInitAttr::default() };
    // SAFETY: `Initiators` drops its pool before its completion queue.
    unsafe { port.create_qp(cq, basics, dc, &[port.ready_step()?, (sending, mask)]) }
}

fn post(port: &Port, initiator: &DcQp, ticket: u64, work: &mut Work) -> Result<(), Error> {
    const ACTION: &str = "post a DC READ";
    let unsupported = |problem: &str| Error::new(ErrorKind::Unsupported, ACTION, problem);
    let extended =
        port.domain.pd().device.libraries.extended.as_ref().map_err(|problem| unsupported(problem))?;
    let (Verb::Read(from), Memory::Part(_, part), Some(raw)) =
        (work.read.verb, &work.read.memory, initiator.raw)
    else {
        return Err(unsupported("it is not a reader's"));
    };
    let AddressHandle { handle, target, .. } = *work.route.0;
    work.started = Instant::now();
    // SAFETY: the pair was made with these operations, and the pool holds the buffer and the route
    // until the READ is done or the pair is destroyed.
    let posted = || unsafe {
        let qp = Some((extended.of_qp)(raw.0)).filter(|qp| !qp.is_null())?;
        let dc = (port.mlx5.of_qp)(qp);
        let (start, read, address, set_sge, complete) = (
            (*qp).wr_start?,
            (*qp).wr_rdma_read?,
            (*dc).wr_set_dc_addr?,
            (*qp).wr_set_sge?,
            (*qp).wr_complete?,
        );
        start(qp);
        ((*qp).wr_id, (*qp).wr_flags) = (ticket, abi::IBV_SEND_SIGNALED);
        read(qp, from.key(), from.address());
        address(dc, handle.0, target.number, target.key);
        set_sge(qp, part.lkey, part.addr, part.length);
        Some(complete(qp))
    };
    check(posted().ok_or_else(|| unsupported("libmlx5 is too old"))?, ACTION)
}

impl Drop for Initiators {
    fn drop(&mut self) {
        self.abandon(&Error::told(ErrorKind::Disconnected, "the reader was dropped"), |_, _| true);
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        let libraries = self.domain.pd().device.libraries;
        // SAFETY: the handle is ours, and every READ kept it alive.
        (!libraries.is_forked()).then(|| unsafe { (libraries.verbs.destroy_ah)(self.handle.0) });
    }
}
