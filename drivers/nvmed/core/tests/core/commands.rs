//! What the model does for each command.

use crate::model::{Fate, Model, Ring, State};

const INVALID_FIELD: u16 = 0x4002;

/// A submission, or any other little-endian bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry(pub Vec<u8>);

impl Entry {
    pub fn number(&self, at: usize, len: usize) -> usize {
        self.0[at..at + len].iter().rev().fold(0, |sum, byte| sum << 8 | usize::from(*byte))
    }

    pub fn opcode(&self) -> u8 {
        self.0[0]
    }

    pub fn id(&self) -> u16 {
        self.number(2, 2).try_into().unwrap()
    }

    pub fn uses_sgl(&self) -> bool {
        self.0[1] == 0x40
    }

    pub fn dword(&self, number: usize) -> usize {
        self.number(number * 4, 4)
    }

    fn namespace(&self) -> u32 {
        self.dword(1).try_into().unwrap()
    }

    /// The first block, and how many.
    pub fn blocks(&self) -> (usize, usize) {
        (self.number(40, 8), self.number(48, 2) + 1)
    }
}

#[derive(Clone, Default)]
pub struct Media {
    pub bytes: Vec<u8>,
    pub shift: u8,
    pub boundary: u16,
    pub metadata: u8,
    pub protection: u8,
    pub write_protected: bool,
    pub guid: u8,
}

impl Media {
    pub fn new(len: usize, shift: u8) -> Self {
        Self { bytes: vec![0; len], shift, ..Self::default() }
    }
}

fn page(fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut page = vec![0; 4096];
    fields.iter().for_each(|(at, bytes)| page[*at..][..bytes.len()].copy_from_slice(bytes));
    page
}

fn identify(state: &State, entry: &Entry) -> Option<Vec<u8>> {
    let (shape, id) = (&state.shape, entry.namespace());
    Some(match (entry.dword(10), state.namespaces.get(&id)) {
        (0, None) => page(&[]),
        (0, Some(it)) => page(&[
            (0, &(it.bytes.len() as u64 >> it.shift).to_le_bytes()),
            (25, &[2, 2]),
            (29, &[it.protection]),
            (33, &[9]),
            (46, &it.boundary.to_le_bytes()),
            (99, &[it.write_protected.into()]),
            (104, &[it.guid]),
            (136, &[it.metadata, 0, it.shift]),
        ]),
        (1, _) => page(&[
            (4, state.serial.as_bytes()),
            (24, b"A model\x1b[2J   "),
            (77, &[shape.mdts]),
            (93, &[1]),
            (257, &[shape.shadow.into(), 1]),
            (516, &state.namespaces.keys().last().unwrap_or(&0).to_le_bytes()),
            (520, &[if shape.optional_commands { 0xc } else { 0 }]),
            (525, &[shape.volatile_cache.into()]),
            (536, &[shape.sgl.into()]),
        ]),
        (2, _) if shape.minor_version > 1 => {
            let ids = state.namespaces.keys().filter(|other| **other > id).take(1024);
            page(&[(0, &ids.flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>())])
        }
        _ => return None,
    })
}

impl Model {
    /// Its status and result, unless it stays outstanding.
    pub fn admin_command(&self, state: &mut State, entry: &Entry) -> Option<(u16, u32)> {
        let (first, second, data) = (entry.dword(10), entry.dword(11), entry.number(24, 8));
        let (low, high) = (first & 0xffff, first >> 16);
        match entry.opcode() {
            0x00 => drop(state.submissions.remove(&low).unwrap()),
            0x04 => {
                assert!(!state.submissions.contains_key(&low), "its submission queue goes first");
                state.completions.remove(&low).unwrap();
            }
            opcode @ (0x01 | 0x05) => {
                assert!(low <= state.shape.queues.into() && high < state.shape.max_entries.into());
                assert!(data % 4096 == 0 && second & 1 == 1);
                let ring =
                    Ring { base: data, entries: high + 1, vector: second >> 16, ..Ring::default() };
                let rings = if opcode == 0x01 {
                    assert!(second >> 16 == low && state.completions.contains_key(&low));
                    &mut state.submissions
                } else {
                    assert!(ring.vector < state.shape.vectors.into() && second & 2 != 0);
                    &mut state.completions
                };
                assert!(rings.insert(low, ring).is_none());
            }
            0x02 => {
                let health =
                    page(&[(0, &[state.warnings, 0x36, 1, 97]), (112, &[state.power_cycles])]);
                self.deliver(data, &if low == 2 { health } else { page(&[]) }[..(high + 1) * 4]);
            }
            0x06 => match identify(state, entry) {
                Some(page) => self.deliver(data, &page),
                None => return Some((INVALID_FIELD, 0)),
            },
            0x08 => {
                let named = |it: &mut (usize, u16, Fate)| {
                    (it.0, usize::from(it.1)) == (low, high)
                        && matches!(it.2, Fate::HangUntilAborted)
                };
                let found = state.held.extract_if(.., named).next();
                found.inspect(|it| self.complete(state, low, it.1, 0x007, 0));
                return Some((0, found.is_none().into()));
            }
            0x09 if first == 0x07 => {
                return Some((0, u32::from(state.shape.queues - 1) * 0x1_0001));
            }
            0x09 if first == 0x0b => state.event_mask = second,
            0x0c => {
                assert!(state.event_request.replace(entry.id()).is_none());
                return None;
            }
            0x7c if state.shape.shadow => state.shadows = Some([data, entry.number(32, 8)]),
            other => panic!("admin command {other:#x}"),
        }
        Some((0, 0))
    }

    /// The addresses and lengths that a command's data pointer names.
    fn walk(&self, entry: &Entry, len: usize) -> Vec<(usize, usize)> {
        let (first, second) = (entry.number(24, 8), entry.number(32, 8));
        if entry.uses_sgl() {
            let list = match entry.0[39] {
                0x00 => entry.0[24..40].to_vec(),
                0x30 => self.fetch(first, entry.number(32, 4)),
                other => panic!("an SGL descriptor of type {other:#x}"),
            };
            let descriptors = list.chunks(16).map(|bytes| Entry(bytes.to_vec()));
            let blocks = descriptors.inspect(|it| assert_eq!(it.0[15], 0));
            let runs: Vec<_> = blocks.map(|it| (it.number(0, 8), it.number(8, 4))).collect();
            assert_eq!(runs.iter().map(|run| run.1).sum::<usize>(), len);
            return runs;
        }
        let head = len.min(4096 - first % 4096);
        let pages = match (len - head).div_ceil(4096) {
            0 => vec![],
            1 => vec![second],
            count => {
                // Otherwise the last entry of the page would be taken as the address of another list.
                assert!(
                    second % 8 == 0 && second % 4096 + count * 8 <= 4096,
                    "a list leaves its page"
                );
                let list = Entry(self.fetch(second, count * 8));
                (0..count).map(|index| list.number(index * 8, 8)).collect()
            }
        };
        assert!(pages.iter().all(|page| page % 4096 == 0), "a later PRP entry has an offset");
        let rest = pages.into_iter().zip((head..len).step_by(4096));
        [(first, head)]
            .into_iter()
            .chain(rest.map(|(page, at)| (page, (len - at).min(4096))))
            .collect()
    }

    pub fn io_command(&self, state: &mut State, entry: &Entry) {
        let (shape, media) = (&state.shape, state.namespaces.get_mut(&entry.namespace()).unwrap());
        assert!(shape.sgl || !entry.uses_sgl());
        assert!(shape.optional_commands || entry.opcode() <= 2);
        let (start, count) = match entry.opcode() {
            0x00 => return,
            0x09 => {
                assert_eq!((entry.dword(10), entry.dword(11)), (0, 4));
                // As some drives do, it fetches a whole page of ranges.
                let parts =
                    self.walk(entry, 4096).into_iter().flat_map(|(at, len)| self.fetch(at, len));
                let range = Entry(parts.collect());
                (range.number(8, 8), range.number(4, 4))
            }
            _ => entry.blocks(),
        };
        let mut bytes = &mut media.bytes[start << media.shift..(start + count) << media.shift];
        if matches!(entry.opcode(), 0x08 | 0x09) {
            return bytes.fill(0);
        }
        assert!(shape.mdts == 0 || bytes.len() <= 4096 << shape.mdts, "a transfer over MDTS");
        for (address, len) in self.walk(entry, bytes.len()) {
            let part = bytes.split_off_mut(..len).unwrap();
            match entry.opcode() {
                0x01 => part.copy_from_slice(&self.fetch(address, len)),
                0x02 => self.deliver(address, part),
                other => panic!("I/O command {other:#x}"),
            }
        }
    }
}
