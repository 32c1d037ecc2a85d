//! Where everything lies in a stream's kept memory, and how a router finds it there.

use vblk_os::Slice;
use vblk_os::stream::Tally;

use super::{Damaged, Inbox, Outbox, Records, inbox, journal, outbox};

/// Buffers are aligned to this, for direct I/O.
const PAGE: usize = 4096;

/// What a protocol keeps in a stream's memory.
pub struct Layout {
    /// Names the protocol and the version of everything in the memory, this module's part too.
    pub version: [u8; 8],
    pub record_bytes: usize,
    /// The most that it ever has queued by [`Outbox::push_bytes`].
    pub reply_bytes: usize,
    pub buffer_bytes: usize,
}

impl Layout {
    const OWN_RECORD_BYTES: usize = size_of::<inbox::Positions>() + size_of::<outbox::Queued>();

    /// The lengths of the memory's parts, in order. From the log on, an idle stream needs none.
    fn parts(&self) -> [usize; 9] {
        let records = Records::OVERHEAD + Self::OWN_RECORD_BYTES + self.record_bytes;
        let mut parts = [
            self.version.len(),
            Tally::BYTES,
            Tally::BYTES,
            records.next_multiple_of(8),
            journal::LOG_BYTES,
            outbox::RING_BYTES,
            self.reply_bytes,
            inbox::CAPACITY,
            self.buffer_bytes,
        ];
        let before_inbox: usize = parts[..7].iter().sum();
        parts[6] += before_inbox.next_multiple_of(PAGE) - before_inbox;
        parts
    }

    pub(super) fn len(&self) -> usize {
        self.parts().iter().sum()
    }
}

/// What a stream's memory holds.
pub(super) struct Contents {
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub records: Records,
    pub buffers: Slice,
    pub transient: Slice,
}

impl Contents {
    pub fn recover(memory: &Slice, layout: &Layout) -> Result<Self, Damaged> {
        let mut end = 0;
        let [version, received, sent, records, log, ring, replies, inbox, buffers] =
            layout.parts().map(|len| {
                end += len;
                memory.slice(end - len, len)
            });
        let found: [u8; 8] = version.load(0);
        // A predecessor may have been killed while it wrote the version.
        if found.iter().zip(layout.version).any(|(found, ours)| ![0, ours].contains(found)) {
            return Err(Damaged("version"));
        }
        version.store(0, &layout.version);

        let lasting = log.as_ptr().addr() - memory.as_ptr().addr();
        let records = Records::recover(records, log)?;
        let of_outbox = records.from(size_of::<inbox::Positions>());
        Ok(Self {
            inbox: Inbox::open(records.clone(), Tally::new(received), inbox)?,
            outbox: Outbox::open(of_outbox, Tally::new(sent), memory.clone(), ring, replies)?,
            records: records.from(Layout::OWN_RECORD_BYTES),
            buffers,
            transient: memory.slice(lasting, memory.len() - lasting),
        })
    }
}
