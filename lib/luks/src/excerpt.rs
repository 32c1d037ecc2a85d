//! The parts of a device that unlocking it reads, in a form that another process can be sent.

use serde::{Deserialize, Serialize};

use super::find::read_at;
use super::header::Stored;
use super::{BLOCK, Base64, Error, Header};

/// A header and its key slots. All else reads as zeros.
#[derive(Debug, Deserialize, Serialize)]
pub struct Excerpt {
    device_size: u64,
    /// Each with its offset.
    pieces: Vec<(u64, Base64)>,
}

impl Excerpt {
    /// `read` is what `header` was found with.
    pub async fn of(
        header: &Header,
        read: impl AsyncFn(u64, &mut [u8]) -> Result<(), String>,
    ) -> Result<Self, Error> {
        let block = BLOCK as u64;
        let copies = match &header.stored {
            Stored::Luks1(_) => (0, block),
            Stored::Luks2(copy) => (0, 2 * copy.size),
        };
        let slots = header.slots()?.into_iter().map(|(_, slot)| {
            let end = slot.offset + slot.material_size() as u64;
            (slot.offset - slot.offset % block, end.next_multiple_of(block))
        });
        let mut pieces = Vec::new();
        for (start, end) in [copies].into_iter().chain(slots) {
            let mut bytes = vec![0; usize::try_from(end - start).expect("at most 8 MiB")];
            read_at(&read, start, &mut bytes).await?;
            pieces.push((start, Base64(bytes)));
        }
        Ok(Self { device_size: header.device_size, pieces })
    }

    pub async fn header(&self) -> Result<Option<Header>, Error> {
        super::find(async |offset, into: &mut [u8]| self.read(offset, into), self.device_size).await
    }

    /// Never fails. It returns what a header's methods expect of a read.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), String> {
        into.fill(0);
        let index = |distance| usize::try_from(distance).unwrap_or(usize::MAX);
        for (start, bytes) in &self.pieces {
            let from = bytes.0.iter().skip(index(offset.saturating_sub(*start)));
            let to = into.iter_mut().skip(index(start.saturating_sub(offset)));
            to.zip(from).for_each(|(to, from)| *to = *from);
        }
        Ok(())
    }
}
