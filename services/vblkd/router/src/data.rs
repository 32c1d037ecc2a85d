//! Where a request's bytes are. A piece or a leg of a request views part of the same memory.

use std::ops::Range;

use vblk_os::Slice;

/// The id of the request that came from a front end, and that a list belongs to.
type Id = u32;

/// Leaving a hole unreported is always safe.
const MAX_HOLES: usize = 1024;

#[derive(Clone, Default)]
enum Source {
    /// No data; for a write, zeros.
    #[default]
    Nothing,
    One(Slice),
    /// The list that belongs to the request that came from a front end.
    Listed(Id),
}

#[derive(Clone, Default)]
pub(crate) struct Data {
    source: Source,
    /// How far into the source this request starts.
    skip: u64,
    /// A guest may change it at any moment.
    pub volatile: bool,
    /// The kernel has found some of it missing, so it goes to a file only through a copy.
    pub has_gaps: bool,
}

impl Data {
    pub fn stable(slice: Slice) -> Self {
        Self { source: Source::One(slice), ..Self::default() }
    }

    /// Whether it stays as it is only while the client's request lasts.
    pub fn is_listed(&self) -> bool {
        matches!(self.source, Source::Listed(_))
    }

    pub fn skipping(&self, bytes: u64) -> Self {
        Self { skip: self.skip + bytes, ..self.clone() }
    }
}

#[derive(Default)]
struct List {
    buffers: Vec<Slice>,
    /// Relative to the start of the request.
    holes: Vec<Range<u64>>,
}

/// The scatter lists of front ends' requests, by request. The vectors are reused.
#[derive(Default)]
pub(crate) struct Lists(Vec<List>);

impl Lists {
    pub fn adopt(&mut self, id: Id, buffers: &mut Vec<Slice>, volatile: bool) -> Data {
        if self.0.len() <= id as usize {
            self.0.resize_with(id as usize + 1, List::default);
        }
        let source = if buffers.len() == 1
            && let Some(only) = buffers.pop()
        {
            Source::One(only)
        } else {
            self.0[id as usize].buffers.append(buffers);
            Source::Listed(id)
        };
        Data { source, skip: 0, volatile, has_gaps: false }
    }

    /// Lets go of a request's buffers, and returns its holes as seen from `offset`.
    pub fn close(&mut self, id: Id, offset: u64) -> Vec<Range<u64>> {
        let list = &mut self.0[id as usize];
        list.buffers.clear();
        let mut holes = std::mem::take(&mut list.holes);
        holes.sort_unstable_by_key(|hole| hole.start);
        holes.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            if joins {
                last.end = last.end.max(next.end);
            }
            joins
        });
        holes.iter_mut().for_each(|hole| *hole = hole.start + offset..hole.end + offset);
        holes
    }

    /// Notes a hole, relative to the start of `data`. Returns false if there is no room.
    pub fn note_hole(&mut self, data: &Data, hole: Range<u64>) -> bool {
        let Source::Listed(owner) = data.source else { return false };
        let holes = &mut self.0[owner as usize].holes;
        let room = holes.len() < MAX_HOLES;
        if room {
            holes.push(data.skip + hole.start..data.skip + hole.end);
        }
        room
    }

    pub fn slices<'a>(
        &'a self,
        data: &'a Data,
        len: u64,
    ) -> impl Iterator<Item = Slice> + Clone + 'a {
        let all = match &data.source {
            Source::Nothing => &[],
            Source::One(slice) => std::slice::from_ref(slice),
            Source::Listed(owner) => &self.0[*owner as usize].buffers[..],
        };
        let [mut skip, mut left] =
            [data.skip, len].map(|n| usize::try_from(n).unwrap_or(usize::MAX));
        let parts = all.iter().map_while(move |slice| {
            let start = skip.min(slice.len());
            let len = left.min(slice.len() - start);
            let wanted = left > 0;
            skip -= start;
            left -= len;
            wanted.then_some((slice, start, len))
        });
        parts.filter(|(_, _, len)| *len > 0).map(|(slice, start, len)| slice.slice(start, len))
    }

    /// Fills `buffer` from the request.
    pub fn gather(&self, data: &Data, buffer: &Slice) {
        let mut at = 0;
        for slice in self.slices(data, buffer.len() as u64) {
            buffer.copy_from(at, &slice);
            at += slice.len();
        }
        if at < buffer.len() {
            buffer.slice(at, buffer.len() - at).zero();
        }
    }

    /// Fills the request from `buffer`.
    pub fn scatter(&self, data: &Data, buffer: &Slice) {
        let mut at = 0;
        for slice in self.slices(data, buffer.len() as u64) {
            slice.copy_from(0, &buffer.slice(at, slice.len()));
            at += slice.len();
        }
    }
}
