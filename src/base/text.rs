//! Short texts that are built on the stack.

use core::fmt::{self, Write};

/// A short text. What does not fit is dropped.
pub(crate) struct Text<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

pub(crate) type Line = Text<256>;

impl<const N: usize> Text<N> {
    pub const fn new() -> Self {
        Self { bytes: [0; N], len: 0 }
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    /// Ends the text with a line break, even if it is full.
    pub fn end_line(&mut self) {
        self.len = self.len.min(N - 1);
        self.push(b'\n');
    }

    pub fn push(&mut self, byte: u8) {
        if let Some(slot) = self.bytes.get_mut(self.len) {
            *slot = byte;
            self.len += 1;
        }
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| self.push(byte));
        Ok(())
    }
}
