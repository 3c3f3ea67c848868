//! Checks a range against the length of a buffer.

use std::ops::{Bound, Range, RangeBounds};

/// Resolves `range` within `0..len`. If it is backwards or too long, the error has the requested ends.
pub(crate) fn resolve<T: Copy + TryInto<u128> + TryFrom<u128>>(
    range: impl RangeBounds<T>,
    len: T,
) -> Result<Range<T>, Range<u128>> {
    let wide = |at: T| at.try_into().unwrap_or(u128::MAX);
    let edge = |bound: Bound<&T>, open: u128, is_end: bool| match bound {
        Bound::Included(&at) => wide(at).saturating_add(is_end.into()),
        Bound::Excluded(&at) => wide(at).saturating_add((!is_end).into()),
        Bound::Unbounded => open,
    };
    let (start, end) = (edge(range.start_bound(), 0, false), edge(range.end_bound(), wide(len), true));
    match (start.try_into(), end.try_into()) {
        (Ok(first), Ok(after)) if start <= end && end <= wide(len) => Ok(first..after),
        _ => Err(start..end),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_means_what_it_does_for_a_slice() {
        let bounds = || {
            [0, 1, 3, 4, usize::MAX]
                .into_iter()
                .flat_map(|at| [Bound::Included(at), Bound::Excluded(at), Bound::Unbounded])
        };
        for range in bounds().flat_map(|start| bounds().map(move |end| (start, end))) {
            assert_eq!(
                resolve(range, 3).ok().map(Vec::from_iter).as_deref(),
                [0, 1, 2].get(range),
                "{range:?}"
            );
        }
    }
}
