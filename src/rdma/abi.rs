//! The parts of libibverbs, librdmacm and libmlx5 that we use. `conformance` checks all of it.
//!
//! Of a struct that the library allocates, only the first fields are declared.
#![allow(unsafe_code, reason = "declares C functions")]

use std::ffi::{c_char, c_int, c_void};

use crate::dynamic::functions;

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    IBV_TRANSPORT_IWARP = 1, IBV_PORT_ACTIVE = 4, IBV_QPF_GRH_REQUIRED = 1, IBV_LINK_LAYER_ETHERNET = 2,
    IBV_DEVICE_MEM_WINDOW_TYPE_2A = 1 << 23, IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24, IBV_MW_TYPE_2 = 2,
    IBV_ACCESS_LOCAL_WRITE = 1, IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4, IBV_ACCESS_MW_BIND = 16,
    IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
    IBV_QPT_RC = 2, IBV_QPT_DRIVER = 0xff, IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6,
    IBV_QP_STATE = 1, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4, IBV_QP_PORT = 1 << 5,
    IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8, IBV_QP_TIMEOUT = 1 << 9, IBV_QP_RETRY_CNT = 1 << 10,
    IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16,
    IBV_WR_RDMA_WRITE = 0, IBV_WR_RDMA_WRITE_WITH_IMM = 1, IBV_WR_SEND = 2, IBV_WR_SEND_WITH_IMM = 3,
    IBV_WR_RDMA_READ = 4, IBV_WR_BIND_MW = 8, IBV_SEND_FENCE = 1, IBV_SEND_SIGNALED = 2,
    IBV_WC_SUCCESS = 0, IBV_WC_LOC_LEN_ERR = 1, IBV_WC_LOC_QP_OP_ERR = 2, IBV_WC_WR_FLUSH_ERR = 5, IBV_WC_REM_INV_REQ_ERR = 9,
    IBV_WC_REM_ACCESS_ERR = 10, IBV_WC_REM_OP_ERR = 11, IBV_WC_RETRY_EXC_ERR = 12, IBV_WC_RNR_RETRY_EXC_ERR = 13,
    IBV_WC_WITH_IMM = 2, IBV_WC_RECV_RDMA_WITH_IMM = 129,
    IBV_QP_INIT_ATTR_PD = 1, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6, IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
    MLX5DV_QP_INIT_ATTR_MASK_DC = 2, MLX5DV_DCTYPE_DCT = 1, MLX5DV_DCTYPE_DCI = 2,
    RDMA_PS_TCP = 0x106, RDMA_OPTION_ID = 0, RDMA_OPTION_ID_TOS = 0, RDMA_OPTION_ID_ACK_TIMEOUT = 3,
    RDMA_CM_EVENT_ADDR_RESOLVED = 0, RDMA_CM_EVENT_ROUTE_RESOLVED = 2, RDMA_CM_EVENT_CONNECT_REQUEST = 4,
    RDMA_CM_EVENT_REJECTED = 8, RDMA_CM_EVENT_ESTABLISHED = 9, RDMA_CM_EVENT_DISCONNECTED = 10,
    RDMA_CM_EVENT_DEVICE_REMOVAL = 11, RDMA_CM_EVENT_ADDR_CHANGE = 14,
}

/// Declares C structs, each `whole` or a `prefix`. Fields that start with `_` are filler.
macro_rules! structs {
    ($($extent:ident $name:ident = $theirs:literal { $($field:ident $(as $path:literal)?: $type:ty),* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub fn describe_structs(claims: &mut crate::dynamic::conformance::Claims) {
            use crate::dynamic::conformance::layout;
            $(layout!(claims, $extent $name = $theirs, { $($field $(= $path)?),* });)*
        }
    };
}

pub type Pd = c_void;
pub type Handle = *mut c_void;

structs! {
    prefix Device = "ibv_device" { _ops: [usize; 2], node_type: u32, transport_type: u32, name: [u8; 64] }
    prefix Context = "ibv_context" {
        device: *mut Device,
        _queries: [usize; 7],
        alloc_mw as "ops.alloc_mw": Option<unsafe extern "C" fn(*mut Pd, u32) -> *mut Mw>,
        _bind_mw: usize,
        dealloc_mw as "ops.dealloc_mw": Option<unsafe extern "C" fn(*mut Mw) -> c_int>,
        _create_cq: usize,
        poll_cq as "ops.poll_cq": Option<unsafe extern "C" fn(*mut Cq, c_int, *mut Wc) -> c_int>,
        req_notify_cq as "ops.req_notify_cq": Option<unsafe extern "C" fn(*mut Cq, c_int) -> c_int>,
        _others: [usize; 12],
        post_send as "ops.post_send": Option<unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int>,
        post_recv as "ops.post_recv": Option<unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int>
    }
    whole DeviceAttr = "ibv_device_attr" {
        _names: [u64; 10], max_mr_size: u64, _ids: [u32; 6], max_qp_wr: u32, device_cap_flags: u32, max_sge: u32,
        max_sge_rd: u32, max_cq: u32, max_cqe: u32, _tables: [u32; 2], max_qp_rd_atom: u32, _pools: [u32; 2],
        max_qp_init_rd_atom: u32, _rest: [u8; 67], phys_port_cnt: u8
    }
    whole PortAttr = "ibv_port_attr" {
        state: u32, max_mtu: u32, active_mtu: u32, _tables: [u32; 2], max_msg_sz: u32, _counters: [u16; 5], lid: u16,
        _link: [u8; 10], link_layer: u8, flags: u8, _rest: [u8; 4]
    }
    prefix Mr = "ibv_mr" { _owners: [usize; 4], handle: u32, lkey: u32, rkey: u32 }
    prefix Mw = "ibv_mw" { _owners: [usize; 2], rkey: u32 }
    prefix Cq = "ibv_cq" { context: *mut Context }
    prefix CompChannel = "ibv_comp_channel" { context: *mut Context, fd: c_int }
    whole Qp = "ibv_qp" {
        context: *mut Context, _owners: [usize; 5], handle: u32, qp_num: u32, _kind: [u32; 2],
        mutex: libc::pthread_mutex_t, cond: libc::pthread_cond_t, events_completed: u32
    }
    whole QpCap = "ibv_qp_cap" { max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32 }
    whole QpInitAttr = "ibv_qp_init_attr" {
        qp_context: Handle, send_cq: *mut Cq, recv_cq: *mut Cq, srq: Handle, cap: QpCap, qp_type: u32, sq_sig_all: u32
    }
    whole AhAttr = "ibv_ah_attr" {
        dgid as "grh.dgid": [u64; 2], _flow_label: u32, sgid_index as "grh.sgid_index": u8, hop_limit as "grh.hop_limit": u8,
        traffic_class as "grh.traffic_class": u8, _padding: u8, dlid: u16, sl: u8, _rate: [u8; 2], is_global: u8, port_num: u8
    }
    whole QpAttr = "ibv_qp_attr" {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, _numbers: [u32; 5], qp_access_flags: u32, cap: QpCap, ah_attr: AhAttr,
        alt_ah_attr: AhAttr, _keys: [u8; 6], max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8,
        timeout: u8, retry_cnt: u8, rnr_retry: u8, _rest: [u8; 11]
    }
    whole Sge = "ibv_sge" { addr: u64, length: u32, lkey: u32 }
    whole SendWr = "ibv_send_wr" {
        wr_id: u64, next: *mut SendWr, sg_list: *const Sge, num_sge: u32, opcode: u32, send_flags: u32, imm_data: u32,
        remote_addr as "wr.rdma.remote_addr": u64, rkey as "wr.rdma.rkey": u32, _unions: [u64; 3],
        mw as "bind_mw.mw": *mut Mw, mw_rkey as "bind_mw.rkey": u32, mr as "bind_mw.bind_info.mr": *mut Mr,
        mw_addr as "bind_mw.bind_info.addr": u64, mw_length as "bind_mw.bind_info.length": u64,
        mw_access as "bind_mw.bind_info.mw_access_flags": u32
    }
    whole RecvWr = "ibv_recv_wr" { wr_id: u64, next: *mut RecvWr, sg_list: *const Sge, num_sge: u32 }
    whole Wc = "ibv_wc" {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, _numbers: [u32; 2],
        wc_flags: u32, _rest: [u16; 3]
    }
    prefix EventChannel = "rdma_event_channel" { fd: c_int }
    prefix CmId = "rdma_cm_id" {
        verbs: *mut Context, _channel: [usize; 2], qp: *mut Qp, local as "route.addr.src_storage": libc::sockaddr_storage,
        peer as "route.addr.dst_storage": libc::sockaddr_storage, _path: [u64; 7], ps: u32, port_num: u8
    }
    whole ConnParam = "rdma_conn_param" {
        private_data: *const u8, private_data_len: u8, responder_resources: u8, initiator_depth: u8, flow_control: u8,
        retry_count: u8, rnr_retry_count: u8, srq: u8, qp_num: u32
    }
    prefix CmEvent = "rdma_cm_event" { id: *mut CmId, listen_id: *mut CmId, event: u32, status: c_int, conn as "param.conn": ConnParam }
    whole SrqInitAttr = "ibv_srq_init_attr" { srq_context: Handle, max_wr as "attr.max_wr": u32, max_sge as "attr.max_sge": u32, _limit: u32 }
    whole QpInitAttrEx = "ibv_qp_init_attr_ex" {
        qp_context: Handle, send_cq: *mut Cq, recv_cq: *mut Cq, srq: Handle, cap: QpCap, qp_type: u32, sq_sig_all: u32,
        comp_mask: u32, pd: *mut Pd, _others: [u64; 7], send_ops_flags: u64
    }
    prefix QpEx = "ibv_qp_ex" {
        qp_base: Qp, comp_mask: u64, wr_id: u64, wr_flags: u32, _atomics: [usize; 4],
        wr_rdma_read: Option<unsafe extern "C" fn(*mut QpEx, u32, u64)>, _others: [usize; 10],
        wr_set_sge: Option<unsafe extern "C" fn(*mut QpEx, u32, u64, u32)>, _set_sge_list: usize,
        wr_start: Option<unsafe extern "C" fn(*mut QpEx)>, wr_complete: Option<unsafe extern "C" fn(*mut QpEx) -> c_int>
    }
    whole DcInitAttr = "mlx5dv_qp_init_attr" {
        comp_mask: u64, create_flags: u32, _padding: u32, dc_type as "dc_init_attr.dc_type": u32,
        access_key as "dc_init_attr.dct_access_key": u64, send_ops_flags: u64
    }
    prefix DcQpEx = "mlx5dv_qp_ex" { comp_mask: u64, wr_set_dc_addr: Option<unsafe extern "C" fn(*mut DcQpEx, Handle, u32, u64)> }
}

functions!(pub struct Verbs {
    device_list = ["ibv_get_device_list"]: fn(*mut c_int) -> Handle;
    free_device_list = ["ibv_free_device_list"]: fn(Handle);
    query_device = ["ibv_query_device"]: fn(*mut Context, *mut DeviceAttr) -> c_int;
    query_port = ["ibv_query_port"]: fn(*mut Context, u8, *mut PortAttr) -> c_int;
    query_gid = ["ibv_query_gid"]: fn(*mut Context, u8, c_int, *mut [u64; 2]) -> c_int;
    alloc_pd = ["ibv_alloc_pd"]: fn(*mut Context) -> *mut Pd;
    dealloc_pd = ["ibv_dealloc_pd"]: fn(*mut Pd) -> c_int;
    reg_mr = ["ibv_reg_mr"]: fn(*mut Pd, u64, usize, u32) -> *mut Mr;
    dereg_mr = ["ibv_dereg_mr"]: fn(*mut Mr) -> c_int;
    create_channel = ["ibv_create_comp_channel"]: fn(*mut Context) -> *mut CompChannel;
    destroy_channel = ["ibv_destroy_comp_channel"]: fn(*mut CompChannel) -> c_int;
    create_cq = ["ibv_create_cq"]: fn(*mut Context, c_int, Handle, *mut CompChannel, c_int) -> *mut Cq;
    destroy_cq = ["ibv_destroy_cq"]: fn(*mut Cq) -> c_int;
    get_cq_event = ["ibv_get_cq_event"]: fn(*mut CompChannel, *mut *mut Cq, *mut Handle) -> c_int;
    ack_cq_events = ["ibv_ack_cq_events"]: fn(*mut Cq, u32);
    modify_qp = ["ibv_modify_qp"]: fn(*mut Qp, *mut QpAttr, u32) -> c_int;
    destroy_qp = ["ibv_destroy_qp"]: fn(*mut Qp) -> c_int;
    status_text = ["ibv_wc_status_str"]: fn(u32) -> *const c_char;
    create_srq = ["ibv_create_srq"]: fn(*mut Pd, *mut SrqInitAttr) -> Handle;
    destroy_srq = ["ibv_destroy_srq"]: fn(Handle) -> c_int;
    create_ah = ["ibv_create_ah"]: fn(*mut Pd, *mut AhAttr) -> Handle;
    destroy_ah = ["ibv_destroy_ah"]: fn(Handle) -> c_int;
});

// Only newer libraries have the tables from here to `Cm`.
functions!(pub struct OptionalAccess {
    reg_mr = ["ibv_reg_mr_iova2"]: fn(*mut Pd, u64, usize, u64, u32) -> *mut Mr;
});

functions!(pub struct DmaBufs {
    reg_mr = ["ibv_reg_dmabuf_mr"]: fn(*mut Pd, u64, usize, u64, c_int, u32) -> *mut Mr;
});

/// The type of `ibv_reg_dmabuf_mr`. A test cannot name `Mr`, so its function returns a pointer to `c_void`.
#[cfg(megablock_pretend)]
pub type RegisterDmaBuf<Output = Mr> =
    unsafe extern "C" fn(*mut Pd, u64, usize, u64, c_int, u32) -> *mut Output;

functions!(pub struct Extended {
    of_qp = ["ibv_qp_to_qp_ex"]: fn(*mut Qp) -> *mut QpEx;
});

functions!(pub struct Mlx5 {
    is_supported = ["mlx5dv_is_supported"]: fn(*mut Device) -> bool;
    create_qp = ["mlx5dv_create_qp"]: fn(*mut Context, *mut QpInitAttrEx, *mut DcInitAttr) -> *mut Qp;
    of_qp = ["mlx5dv_qp_ex_from_ibv_qp_ex"]: fn(*mut QpEx) -> *mut DcQpEx;
});

functions!(pub struct Cm {
    devices = ["rdma_get_devices"]: fn(*mut c_int) -> *mut *mut Context;
    create_channel = ["rdma_create_event_channel"]: fn() -> *mut EventChannel;
    destroy_channel = ["rdma_destroy_event_channel"]: fn(*mut EventChannel);
    create_id = ["rdma_create_id"]: fn(*mut EventChannel, *mut *mut CmId, Handle, u32) -> c_int;
    destroy_id = ["rdma_destroy_id"]: fn(*mut CmId) -> c_int;
    migrate_id = ["rdma_migrate_id"]: fn(*mut CmId, *mut EventChannel) -> c_int;
    set_option = ["rdma_set_option"]: fn(*mut CmId, u32, u32, *const u8, usize) -> c_int;
    bind = ["rdma_bind_addr"]: fn(*mut CmId, *const libc::sockaddr) -> c_int;
    listen = ["rdma_listen"]: fn(*mut CmId, c_int) -> c_int;
    resolve_addr = ["rdma_resolve_addr"]: fn(*mut CmId, *const libc::sockaddr, *const libc::sockaddr, c_int) -> c_int;
    resolve_route = ["rdma_resolve_route"]: fn(*mut CmId, c_int) -> c_int;
    create_qp = ["rdma_create_qp"]: fn(*mut CmId, *mut Pd, *mut QpInitAttr) -> c_int;
    connect = ["rdma_connect"]: fn(*mut CmId, *const ConnParam) -> c_int;
    accept = ["rdma_accept"]: fn(*mut CmId, *const ConnParam) -> c_int;
    reject = ["rdma_reject"]: fn(*mut CmId, *const u8, u8) -> c_int;
    disconnect = ["rdma_disconnect"]: fn(*mut CmId) -> c_int;
    get_event = ["rdma_get_cm_event"]: fn(*mut EventChannel, *mut *mut CmEvent) -> c_int;
    ack_event = ["rdma_ack_cm_event"]: fn(*mut CmEvent) -> c_int;
    event_text = ["rdma_event_str"]: fn(u32) -> *const c_char;
});
