//! A controller that checks its host against the specification, and misbehaves on request.
//!
//! It runs on the test's thread and has its own clock, so hours pass in milliseconds. It takes
//! layouts from the specification's byte offsets, not from the structs that the driver uses.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use vblk_nvmed_core::{Clock, Dma, Interrupts, Registers, Witness, memory_bytes};

use crate::commands::{Entry, Media};

/// Both above 4 GiB, so that a dropped upper half shows.
const DRIVER_MEMORY: usize = 0x12_0000_0000;
pub const DATA: usize = 0x34_0000_0000;
pub const DATA_BYTES: usize = 8 << 20;

#[derive(Clone, Debug)]
pub struct Shape {
    pub queues: u16,
    pub vectors: u16,
    pub max_entries: u16,
    pub stride_shift: u8,
    /// In units of 500 ms.
    pub timeout: u8,
    /// How long enabling and disabling really take.
    pub slowness: Duration,
    pub mdts: u8,
    pub sgl: bool,
    pub shadow: bool,
    pub optional_commands: bool,
    pub volatile_cache: bool,
    pub minor_version: u8,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            queues: 4,
            vectors: 8,
            max_entries: 1024,
            stride_shift: 0,
            timeout: 20,
            slowness: Duration::from_millis(3),
            mdts: 5,
            sgl: false,
            shadow: false,
            optional_commands: true,
            volatile_cache: true,
            minor_version: 4,
        }
    }
}

/// What becomes of the next I/O command.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Fail(u16),
    HangUntilAborted,
    Hang,
    CompleteTwice,
}

pub type Harm = fn(&mut State);

#[derive(Default)]
pub struct Ring {
    pub base: usize,
    pub entries: usize,
    pub head: usize,
    pub tail: usize,
    pub flipped: bool,
    pub vector: usize,
}

#[derive(Default)]
pub struct State {
    pub shape: Shape,
    pub namespaces: BTreeMap<u32, Media>,
    pub serial: &'static str,
    pub warnings: u8,
    pub power_cycles: u8,

    pub fates: VecDeque<Fate>,
    /// Every register reads as all ones, and nothing happens any more.
    pub gone: bool,
    pub fatal: bool,
    /// Readiness never changes, and no shutdown ends.
    pub frozen: bool,
    pub deaf_admin: bool,
    pub deaf_io: bool,
    /// When it will be harmed, and how.
    pub doom: Option<(Duration, Harm)>,

    /// What it has seen: each I/O command and its queue, each admin opcode, and so on.
    pub io: Vec<(usize, Entry)>,
    pub admin: Vec<u8>,
    pub resets: usize,
    pub doorbells: usize,
    pub register_reads: usize,
    pub masked: [bool; 32],
    pub raised: [usize; 32],
    pub shut_down: bool,
    /// After how many resets the driver gave it up.
    pub failed_at: Option<usize>,

    pub submissions: BTreeMap<usize, Ring>,
    pub completions: BTreeMap<usize, Ring>,
    pub shadows: Option<[usize; 2]>,
    /// With shadows: whether it watches them, or wants the real doorbell.
    pub polling: bool,
    /// Commands that it has taken and not completed: queue, id and fate.
    pub held: Vec<(usize, u16, Fate)>,
    pub event_request: Option<u16>,
    pub event_mask: usize,
    registers: BTreeMap<usize, u32>,
    enabled: bool,
    ready: bool,
    changed_at: Duration,
}

pub struct Model {
    state: RefCell<State>,
    memory: Vec<AtomicU32>,
    pub data: RefCell<Vec<u8>>,
    pub time: Cell<Duration>,
}

impl Model {
    pub fn new(shape: Shape, namespaces: impl IntoIterator<Item = (u32, Media)>) -> Self {
        let namespaces = namespaces.into_iter().collect();
        Self {
            state: RefCell::new(State { shape, namespaces, serial: "S1", ..State::default() }),
            // What an earlier driver left: every phase tag is set.
            memory: (0..memory_bytes(4) / 4).map(|_| AtomicU32::new(u32::MAX)).collect(),
            data: RefCell::new(vec![0; DATA_BYTES]),
            time: Cell::default(),
        }
    }

    pub fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    /// DMA. It panics outside the two areas, as an IOMMU would fault.
    pub fn fetch(&self, address: usize, len: usize) -> Vec<u8> {
        assert_eq!((address | len) % 4, 0, "DMA of less than a dword");
        if let Some(at) = address.checked_sub(DATA) {
            return self.data.borrow()[at..at + len].to_vec();
        }
        let words = &self.memory[(address - DRIVER_MEMORY) / 4..][..len / 4];
        words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect()
    }

    pub fn deliver(&self, address: usize, bytes: &[u8]) {
        if let Some(at) = address.checked_sub(DATA) {
            return self.data.borrow_mut()[at..at + bytes.len()].copy_from_slice(bytes);
        }
        let words = &self.memory[(address - DRIVER_MEMORY) / 4..][..bytes.len() / 4];
        for (word, bytes) in words.iter().zip(bytes.as_chunks().0) {
            word.store(u32::from_ne_bytes(*bytes), Relaxed);
        }
    }

    pub fn complete(&self, state: &mut State, queue: usize, id: u16, status: u16, result: u32) {
        let ring = state.completions.get_mut(&queue).unwrap();
        let tagged = status << 1 | u16::from(!ring.flipped);
        let halves = [0, 0, 0, queue.try_into().unwrap(), id, tagged].map(u16::to_le_bytes);
        let entry = [&result.to_le_bytes()[..], halves.as_flattened()].concat();
        self.deliver(ring.base + ring.tail * 16, &entry);
        ring.tail = (ring.tail + 1) % ring.entries;
        ring.flipped ^= ring.tail == 0;
        state.raised[ring.vector] += usize::from(!state.masked[ring.vector]);
    }

    /// Completes the request for events, which must be there.
    pub fn raise_event(&self, event: u32) {
        let state = &mut *self.state();
        let id = state.event_request.take().expect("the host has asked for events");
        self.complete(state, 0, id, 0, event);
    }

    /// Lets time pass, and does what has been asked.
    pub fn run_for(&self, time: Duration) {
        self.time.set(self.time.get() + time);
        let state = &mut *self.state();
        if let Some((_, harm)) = state.doom.take_if(|doom| doom.0 <= self.time.get()) {
            harm(state);
        }
        if state.gone {
            return;
        }
        if !state.frozen && self.time.get() >= state.changed_at + state.shape.slowness {
            state.ready = state.enabled;
            state.shut_down |= state.registers.get(&0x14).is_some_and(|value| value >> 14 & 3 == 1);
        }
        for queue in state.submissions.keys().copied().collect::<Vec<_>>() {
            if !state.fatal && !(if queue == 0 { state.deaf_admin } else { state.deaf_io }) {
                self.follow_shadows(state, queue);
                self.take_commands(state, queue);
            }
        }
    }

    fn follow_shadows(&self, state: &mut State, queue: usize) {
        let Some([shadows, events]) = state.shadows.filter(|_| queue > 0) else { return };
        let stride = 4 << state.shape.stride_shift;
        let rings = [state.submissions.get_mut(&queue), state.completions.get_mut(&queue)];
        for (which, ring) in rings.into_iter().flatten().enumerate() {
            let at = (queue * 2 + which) * stride;
            let index = if which == 0 { &mut ring.tail } else { &mut ring.head };
            if state.polling || which == 1 {
                *index = Entry(self.fetch(shadows + at, 4)).number(0, 4);
            }
            // The index that was passed last is not passed again before the queue is full.
            let event = (*index + ring.entries - usize::from(state.polling)) % ring.entries;
            self.deliver(events + at, &u32::try_from(event).unwrap().to_le_bytes());
        }
    }

    fn take_commands(&self, state: &mut State, queue: usize) {
        while let Some(ring) = state.submissions.get_mut(&queue).filter(|it| it.head != it.tail) {
            let out = &state.completions[&queue];
            if (out.tail + 1) % out.entries == out.head {
                return;
            }
            let entry = Entry(self.fetch(ring.base + ring.head * 64, 64));
            ring.head = (ring.head + 1) % ring.entries;
            let id = entry.id();
            assert!(id != 0xffff && state.held.iter().all(|it| (it.0, it.1) != (queue, id)));
            if queue == 0 {
                state.admin.push(entry.opcode());
                if let Some((status, result)) = self.admin_command(state, &entry) {
                    self.complete(state, 0, id, status, result);
                }
                continue;
            }
            state.io.push((queue, entry.clone()));
            match state.fates.pop_front() {
                Some(Fate::Fail(status)) => self.complete(state, queue, id, status, 0),
                Some(fate @ (Fate::Hang | Fate::HangUntilAborted)) => {
                    state.held.push((queue, id, fate))
                }
                fate => {
                    self.io_command(state, &entry);
                    (0..=fate.iter().count()).for_each(|_| self.complete(state, queue, id, 0, 0));
                }
            }
        }
    }

    fn configure(&self, state: &mut State, value: u32) {
        let enable = value & 1 != 0;
        if enable == state.enabled {
            return;
        }
        assert!(!enable || !state.ready, "enabled before it had stopped");
        assert!(enable || state.ready || state.frozen, "disabled before it was ready");
        (state.enabled, state.changed_at) = (enable, self.time.get());
        if !enable {
            state.resets += 1;
            (state.submissions, state.completions, state.held) = Default::default();
            (state.shadows, state.event_request) = (None, None);
            (state.fatal, state.shut_down) = (false, false);
            return;
        }
        assert_eq!(value, 0x0046_0001);
        let register = |offset| state.registers[&offset] as usize;
        let ring = |at, entries| Ring {
            base: register(at) | register(at + 4) << 32,
            entries,
            ..Ring::default()
        };
        let sizes = register(0x24);
        let rings = [ring(0x28, (sizes & 0xfff) + 1), ring(0x30, (sizes >> 16) + 1)];
        [state.submissions, state.completions] = rings.map(|ring| [(0, ring)].into());
    }
}

impl Registers for Model {
    fn bytes(&self) -> usize {
        0x4000
    }

    fn read(&self, offset: usize) -> u32 {
        let mut state = self.state();
        state.register_reads += 1;
        let Shape { max_entries, timeout, stride_shift, minor_version, .. } = state.shape;
        match offset {
            _ if state.gone => u32::MAX,
            0x00 => u32::from(max_entries - 1) | 1 << 16 | u32::from(timeout) << 24,
            0x04 => u32::from(stride_shift) | 1 << 5,
            0x08 => 1 << 16 | u32::from(minor_version) << 8,
            0x14 => state.registers.get(&offset).copied().unwrap_or(0),
            0x1c => {
                u32::from(state.ready)
                    | u32::from(state.fatal) << 1
                    | u32::from(state.shut_down) << 3
            }
            _ => panic!("a read of register {offset:#x}"),
        }
    }

    fn write(&self, offset: usize, value: u32) {
        let state = &mut *self.state();
        if state.gone {
            return;
        }
        let Some(bell) = offset.checked_sub(0x1000) else {
            assert!(offset == 0x14 || !state.enabled, "register {offset:#x} written while enabled");
            state.registers.insert(offset, value);
            return if offset == 0x14 {
                self.configure(state, value)
            };
        };
        assert!(state.enabled && state.ready && !state.shut_down, "a doorbell during a reset");
        let stride = 4 << state.shape.stride_shift;
        assert_eq!(bell % stride, 0, "a doorbell off its stride");
        let (queue, is_head) = (bell / stride / 2, bell / stride % 2 == 1);
        let rings = if is_head { &mut state.completions } else { &mut state.submissions };
        let ring = rings.get_mut(&queue).expect("a doorbell of a queue that exists");
        assert!((value as usize) < ring.entries);
        *(if is_head { &mut ring.head } else { &mut ring.tail }) = value as usize;
        state.doorbells += usize::from(queue > 0 && !is_head);
    }
}

impl Dma for Model {
    fn words(&self) -> &[AtomicU32] {
        &self.memory
    }

    fn address(&self) -> u64 {
        DRIVER_MEMORY as u64
    }
}

impl Interrupts for Model {
    fn vectors(&self) -> u16 {
        self.state().shape.vectors
    }

    fn mask(&self, vector: u16, masked: bool) {
        self.state().masked[usize::from(vector)] = masked;
    }

    fn wake_all(&self) {}
}

impl Witness for Model {
    fn note_failure(&self) {
        let state = &mut *self.state();
        state.failed_at.get_or_insert(state.resets);
    }
}

impl Clock for Model {
    fn now(&self) -> Duration {
        self.time.get()
    }

    fn pause(&self) {
        assert!(self.time.get() < Duration::from_secs(3600), "a wait that does not end");
        self.run_for(Duration::from_millis(1));
    }
}
