//! The server's side of the protocol, for one client.

use std::ops::Range;

use super::error::{check_commit, check_range};
use super::persist::{Medium, Writer};
use super::wire::{HEADER, Message};
use super::{Error, ErrorKind};

pub(super) struct Session<'a, M> {
    writer: Writer<'a, M>,
    handled: u64,
    /// The range of the read that the next answer carries.
    read: Option<Range<usize>>,
}

impl<'a, M: Medium> Session<'a, M> {
    pub fn new(medium: &'a M) -> Self {
        Self { writer: Writer::new(medium), handled: 0, read: None }
    }

    /// Whether `answer` must come before the next request.
    pub fn must_answer(&self) -> bool {
        self.read.is_some()
    }

    /// Applies one request. After an error the session is over.
    pub fn handle(&mut self, request: &[u8]) -> Result<(), Error> {
        let size = self.writer.medium.size();
        match Message::parse(request) {
            Some(Message::Write { offset, extent, data }) => {
                check_range(offset, extent, size)?;
                self.writer.write(offset as usize, data)?;
            }
            Some(Message::Commit { offset, value }) => {
                check_commit(offset, size)?;
                self.writer.commit(offset as usize, value)?;
            }
            Some(Message::Read { offset, len }) => {
                check_range(offset, len, size)?;
                self.read = Some(offset as usize..(offset + len) as usize);
            }
            _ => {
                return Err(Error::new(
                    ErrorKind::Protocol,
                    format_args!("take a request of {} bytes", request.len()),
                    "it is malformed",
                ));
            }
        }
        self.handled += 1;
        Ok(())
    }

    /// Makes all that was handled durable, and only then writes the answer that says so. Returns its length.
    pub fn answer(&mut self, room: &mut [u8]) -> Result<usize, Error> {
        self.writer.barrier()?;
        let range = self.read.take().unwrap_or_default();
        let (offset, len) = (range.start, range.len());
        if len > 0 {
            self.writer.medium.prepare(range, false)?;
            self.writer.medium.load(offset, &mut room[HEADER..][..len]);
        }
        Ok(Message::Done { through: self.handled, data: &[] }.write_to(room) + len)
    }
}
