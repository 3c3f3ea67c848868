//! Allocations that may fail, so that a sample is lost rather than a program that handles a lack of memory.

/// A box, as the only kind that stable Rust can fail to make.
pub(super) type Boxed<T> = Box<[T; 1]>;

pub(super) fn boxed<T>(value: T) -> Option<Boxed<T>> {
    let mut room = with_capacity(1)?;
    room.push(value);
    room.try_into().ok()
}

pub(super) fn with_capacity<T>(len: usize) -> Option<Vec<T>> {
    let mut room = Vec::new();
    room.try_reserve_exact(len).ok().map(|()| room)
}

pub(super) fn copy<T: Copy>(values: &[T]) -> Option<Vec<T>> {
    let mut copy = with_capacity(values.len())?;
    copy.extend_from_slice(values);
    Some(copy)
}

/// Runs code of other crates that makes a few small allocations, if there is room for many more.
pub(super) fn if_there_is_room<R>(run: impl FnOnce() -> R) -> Option<R> {
    let room = [(); 8].map(|()| with_capacity::<u8>(32 << 10));
    let has_room = std::hint::black_box(room).iter().all(Option::is_some);
    has_room.then(run)
}
