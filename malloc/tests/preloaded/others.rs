//! Programs that know about another allocator, and libraries that search for `malloc` in their own way.

use crate::programs::{LINKED_OTHERS, OTHERS, OWN_MALLOC, WITH_STATIC_CXX, passes};

#[test]
fn jemallocs_calls_mix_with_malloc() {
    for case in ["jemallocs_calls", "nallocx_is_exact"] {
        passes(&mut OTHERS.case(case));
        passes(&mut LINKED_OTHERS.bare(case));
    }
    passes(OTHERS.case("jemallocs_calls").env("MEGABLOCK_SYSTEM", "1"));
}

#[test]
fn a_search_that_finds_glibc_first_still_leads_to_this_heap() {
    for case in ["deep_binding", "lazy_deep_binding", "early_deep_binding", "glibcs_handle"] {
        passes(&mut OTHERS.case(case));
        passes(&mut LINKED_OTHERS.bare(case));
    }
    passes(OTHERS.case("deep_binding").env("MEGABLOCK_SYSTEM", "1"));
}

#[test]
fn where_another_malloc_has_won_our_other_calls_use_it() {
    passes(&mut OTHERS.bare("plug_ins"));
    passes(&mut OTHERS.case("plug_ins"));
    passes(&mut OWN_MALLOC.case("new_uses_the_programs_malloc"));
    passes(&mut OWN_MALLOC.case("jemallocs_calls"));
}

#[test]
fn a_failed_new_throws_with_a_static_cxx_library() {
    for (program, case) in &WITH_STATIC_CXX {
        passes(&mut program.bare(case));
    }
    passes(&mut OTHERS.case("plug_in_with_its_own_cxx_library"));
    passes(&mut OTHERS.bare("plug_in_that_hides_its_cxx_library"));
}
