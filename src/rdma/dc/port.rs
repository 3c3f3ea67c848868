//! An mlx5 port, and the queue pairs that DC needs on it.
#![allow(unsafe_code, reason = "calls libmlx5")]

use std::sync::OnceLock;

use crate::dynamic::Library;
use crate::rdma::abi::{self, AhAttr, DcInitAttr, Mlx5, PortAttr, QpAttr, QpInitAttrEx};
use crate::rdma::cq::Cq;
use crate::rdma::error::{check, made};
use crate::rdma::library::INSTALL;
use crate::rdma::raw::Raw;
use crate::rdma::{Connection, Domain, Error, ErrorKind};

/// How DC packets travel. rdma_cm cannot choose that for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DcPath {
    /// Which of the port's addresses to use on RoCE. The default, 3, is usually RoCE v2 over IPv4.
    pub gid_index: u8,
    /// The default is 0.
    pub traffic_class: u8,
    /// From 0, the default, to 15.
    pub service_level: u8,
    /// The default is 64.
    pub hop_limit: u8,
}

impl Default for DcPath {
    fn default() -> Self {
        Self { gid_index: 3, traffic_class: 0, service_level: 0, hop_limit: 64 }
    }
}

pub(super) struct Port {
    pub domain: Domain,
    pub number: u8,
    pub state: PortAttr,
    pub mlx5: &'static Mlx5,
    pub path: DcPath,
}

pub(super) struct DcQp {
    domain: Domain,
    /// `None` once it has been destroyed.
    pub raw: Option<Raw<abi::Qp>>,
}

impl Domain {
    fn mlx5(&self) -> Result<&'static Mlx5, Error> {
        static LOADED: OnceLock<Result<Mlx5, String>> = OnceLock::new();
        let refuse = |problem: &str| {
            Error::new(ErrorKind::Unsupported, format_args!("use DC on {}", self.device().name), problem)
        };
        // SAFETY: that is the name of the library that the table describes.
        let loaded = LOADED.get_or_init(|| unsafe { Mlx5::load(&Library::open(&["libmlx5.so.1"])?, 0) });
        let mlx5 = loaded
            .as_ref()
            .map_err(|problem| refuse(&format!("only mlx5 devices have it, and we {problem}; {INSTALL}")))?;
        // SAFETY: the device is open.
        let is_mlx5 = unsafe { (mlx5.is_supported)(self.pd().device.table().device) };
        if is_mlx5 { Ok(mlx5) } else { Err(refuse("only mlx5 devices have it; use RC")) }
    }

    /// Checks that the device has the DC transport.
    ///
    /// # Errors
    ///
    /// Unless it is an mlx5 device, and libmlx5 is there.
    pub fn check_dc(&self) -> Result<(), Error> {
        self.mlx5().map(drop)
    }
}

impl Port {
    pub fn of(connection: &Connection, path: DcPath) -> Result<Self, Error> {
        let (domain, number) = (connection.domain().clone(), connection.with_id(|id| id.fields().port_num));
        domain.pd().device.libraries.check_process()?;
        if path.service_level > 15 {
            return Err(Error::invalid(
                format_args!("use service level {}", path.service_level),
                "the most is 15",
            ));
        }
        Ok(Self { mlx5: domain.mlx5()?, state: domain.pd().device.port(number)?, domain, number, path })
    }

    fn is_ethernet(&self) -> bool {
        u32::from(self.state.link_layer) == abi::IBV_LINK_LAYER_ETHERNET
    }

    /// The index of the source GID, or `None` if the LID is enough. A virtual InfiniBand port needs GID
    /// 0.
    fn gid_index(&self) -> Option<u8> {
        let needs_gid = u32::from(self.state.flags) & abi::IBV_QPF_GRH_REQUIRED != 0;
        if self.is_ethernet() { Some(self.path.gid_index) } else { needs_gid.then_some(0) }
    }

    /// Returns the source GID, or zero if the LID is enough.
    pub fn gid(&self) -> Result<[u64; 2], Error> {
        let (device, index, mut gid) = (&self.domain.pd().device, self.gid_index().unwrap_or(0), [0; 2]);
        // SAFETY: the device is open, and the output is live.
        let code = self.gid_index().map(|_| unsafe {
            (device.libraries.verbs.query_gid)(device.context.0, self.number, index.into(), &raw mut gid)
        });
        if code.is_some_and(|code| code != 0 || gid == [0; 2]) {
            return Err(Error::invalid(
                format_args!("use GID index {index}"),
                "the port has no such address; see `ibv_devinfo -v`",
            ));
        }
        Ok(gid)
    }

    pub fn ah_attr_for(&self, dgid: [u64; 2], dlid: u16) -> AhAttr {
        let DcPath { traffic_class, service_level: sl, hop_limit, .. } = self.path;
        let (is_global, sgid_index) = (self.gid_index().is_some().into(), self.gid_index().unwrap_or(0));
        AhAttr {
            dgid,
            sgid_index,
            hop_limit,
            traffic_class,
            dlid,
            sl,
            is_global,
            port_num: self.number,
            ..AhAttr::default()
        }
    }

    /// Makes a queue pair, and takes it through `steps` once it is at INIT.
    ///
    /// # Safety
    ///
    /// The completion queue, and any receive queue in `basics`, outlive the result.
    pub unsafe fn create_qp(
        &self,
        cq: &Cq,
        basics: QpInitAttrEx,
        dc: DcInitAttr,
        steps: &[(QpAttr, u32)],
    ) -> Result<DcQp, Error> {
        const ACTION: &str = "set up a DC queue pair";
        let (device, pd, comp_mask) =
            (&self.domain.pd().device, self.domain.as_raw(), basics.comp_mask | abi::IBV_QP_INIT_ATTR_PD);
        let mut basics = QpInitAttrEx {
            send_cq: cq.raw.0,
            recv_cq: cq.raw.0,
            qp_type: abi::IBV_QPT_DRIVER,
            comp_mask,
            pd,
            ..basics
        };
        let mut dc = DcInitAttr { comp_mask: abi::MLX5DV_QP_INIT_ATTR_MASK_DC.into(), ..dc };
        // SAFETY: the caller keeps the queues alive for as long as the pair, and the settings are live.
        let raw =
            made(unsafe { (self.mlx5.create_qp)(device.context.0, &raw mut basics, &raw mut dc) }, ACTION)?;
        let qp = DcQp { domain: self.domain.clone(), raw: Some(raw) };
        let access = if dc.dc_type == abi::MLX5DV_DCTYPE_DCT { abi::IBV_QP_ACCESS_FLAGS } else { 0 };
        let init = QpAttr {
            qp_state: abi::IBV_QPS_INIT,
            port_num: self.number,
            qp_access_flags: abi::IBV_ACCESS_REMOTE_READ,
            ..QpAttr::default()
        };
        for &(mut settings, mask) in
            [(init, abi::IBV_QP_PKEY_INDEX | abi::IBV_QP_PORT | access)].iter().chain(steps)
        {
            // SAFETY: the pair and the settings are live.
            let code = unsafe {
                (device.libraries.verbs.modify_qp)(raw.0, &raw mut settings, mask | abi::IBV_QP_STATE)
            };
            check(code, ACTION)?;
        }
        Ok(qp)
    }

    /// The attributes for the transition to RTR. The kernel demands an address vector, so it is given
    /// this port's own address.
    pub fn ready_step(&self) -> Result<(QpAttr, u32), Error> {
        let ah_attr = self.ah_attr_for(self.gid()?, self.state.lid);
        let settings = QpAttr {
            qp_state: abi::IBV_QPS_RTR,
            path_mtu: self.state.active_mtu,
            ah_attr,
            min_rnr_timer: 12,
            ..QpAttr::default()
        };
        Ok((settings, abi::IBV_QP_PATH_MTU | abi::IBV_QP_AV))
    }
}

impl DcQp {
    /// Destroys the queue pair, and returns whether the device has released all that was posted.
    pub fn destroy(&mut self) -> bool {
        let libraries = self.domain.pd().device.libraries;
        // SAFETY: the pair is ours, and is not used again.
        self.raw
            .take()
            .is_none_or(|raw| !libraries.is_forked() && unsafe { (libraries.verbs.destroy_qp)(raw.0) } == 0)
    }
}

impl Drop for DcQp {
    fn drop(&mut self) {
        self.destroy();
    }
}
