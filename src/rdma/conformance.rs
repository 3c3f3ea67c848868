//! Checks `abi` against Debian's headers and libraries, which `tests/scripts/check-abi` fetches.

use super::abi::{self, Cm, DmaBufs, Extended, Mlx5, OptionalAccess, Verbs};
use crate::dynamic::conformance::{Claims, fetched};

/// The macros stand for inline wrappers, and we call what they wrap.
const HEAD: &str =
    "#include <infiniband/mlx5dv.h>\n#include <rdma/rdma_cma.h>\n#undef ibv_reg_mr\n#undef ibv_query_port";

#[test]
#[ignore = "needs Debian's headers: run tests/scripts/check-abi"]
fn verbs_rdma_cm_and_mlx5() {
    let [mut verbs, mut cm, mut mlx5] = [(); 3].map(|()| Claims::default());
    abi::describe_structs(&mut verbs);
    abi::CONSTANTS.iter().for_each(|(name, value)| verbs.equal(name, value));
    for (member, sizes) in [
        ("ibv_context_ops::alloc_mw", &[8, 8, 4][..]),
        ("ibv_context_ops::dealloc_mw", &[4, 8]),
        ("ibv_context_ops::poll_cq", &[4, 8, 4, 8]),
        ("ibv_context_ops::req_notify_cq", &[4, 8, 4]),
        ("ibv_context_ops::post_send", &[4, 8, 8, 8]),
        ("ibv_context_ops::post_recv", &[4, 8, 8, 8]),
        ("ibv_qp_ex::wr_rdma_read", &[0, 8, 4, 8]),
        ("ibv_qp_ex::wr_set_sge", &[0, 8, 4, 8, 4]),
        ("ibv_qp_ex::wr_start", &[0, 8]),
        ("ibv_qp_ex::wr_complete", &[4, 8]),
        ("mlx5dv_qp_ex::wr_set_dc_addr", &[0, 8, 8, 4, 8]),
    ] {
        verbs.pointer(format_args!("decltype({member})"), sizes);
    }
    [Verbs::describe, OptionalAccess::describe, DmaBufs::describe, Extended::describe]
        .iter()
        .for_each(|describe| describe(&mut verbs, 0));
    Cm::describe(&mut cm, 0);
    Mlx5::describe(&mut mlx5, 0);
    for (claims, library) in [(verbs, "libibverbs.so.1"), (cm, "librdmacm.so.1"), (mlx5, "libmlx5.so.1")] {
        claims.assert_true_of(HEAD, &fetched("RDMA_INCLUDE"));
        claims.assert_exported_by(&format!("{}/{library}", fetched("RDMA_LIBRARIES")));
    }
}
