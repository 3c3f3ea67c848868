//! A list that only grows, with no lock. A thread that stalls, or that a fork leaves behind, blocks nobody.

use once_cell::race::OnceBox;

use super::fallible;

pub(super) struct Chain<T>(OnceBox<[(T, Chain<T>); 1]>);

impl<T> Chain<T> {
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        std::iter::successors(self.0.get(), |[(_, rest)]| rest.0.get()).map(|[(member, _)]| member)
    }

    /// The first answer of `accept`. Where the list ends, a member from `make` is added and asked.
    pub fn find_or_add<'a, R>(
        &'a self,
        accept: impl Fn(&'a T) -> Option<R>,
        make: impl Fn() -> Option<T>,
    ) -> Option<R> {
        let (mut chain, link) = (self, || fallible::boxed((make()?, Self::new())));
        loop {
            let [(member, rest)] = chain.0.get_or_try_init(|| link().ok_or(())).ok()?;
            match accept(member) {
                None => chain = rest,
                answer => return answer,
            }
        }
    }
}
