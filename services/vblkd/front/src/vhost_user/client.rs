//! A connected client: what it has set up, and the polling of the queues that it has started.
//!
//! A queue starts as soon as it is described and enabled, without waiting for a kick, and is
//! polled from then on. So it does not matter when, or to which router, the kick was sent.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, fence};

use vblk_os::Interrupt;
use vhost::vhost_user::VhostUserProtocolFeatures;

use super::Device;
use super::block::{Code, Features, USUAL_QUEUE_SIZE};
use super::channel::{Channel, Message};
use super::error::QueueError;
use super::inflight::Region;
use super::queue::{Pending, Queue, Unanswered};
use super::ring::{Addresses, Ring};
use crate::Port;
use crate::guest_memory::Memory;

/// What the client has said about one queue.
#[derive(Default)]
pub struct Slot {
    pub size: u32,
    pub base: u16,
    pub addresses: Option<Addresses>,
    /// In the poller for as long as it is here.
    pub kick: Option<OwnedFd>,
    pub call: Option<Interrupt>,
    pub error: Option<Interrupt>,
    pub enabled: bool,
    /// A message is waiting for the queue to fall idle.
    pub stopping: bool,
    pub queue: Option<Box<Queue>>,
    pub unanswered: Option<Unanswered>,
}

impl Slot {
    pub fn drop_kick(&mut self, port: &dyn Port) {
        if let Some(kick) = self.kick.take() {
            port.poller().remove(kick);
        }
    }

    /// The queue must be idle. It starts again with its next kick handle.
    pub fn stop(&mut self, port: &dyn Port) {
        if let Some(queue) = self.queue.take() {
            (self.base, self.unanswered) = queue.stop();
        }
        self.drop_kick(port);
        self.stopping = false;
    }

    pub fn ring_call(&self) {
        if let Some(call) = &self.call {
            call.ring();
        }
    }

    fn report(&self, index: usize, error: QueueError, device: &mut Device) {
        device.warnings.warn(format_args!("queue {index} is stopped until a reset: {error}"));
        if let Some(bell) = &self.error {
            bell.ring();
        }
    }
}

pub struct Client {
    pub channel: Channel,
    /// A message that waits for the slots that are `stopping`. None is read behind it.
    pub deferred: Option<Message>,
    pub features: Features,
    pub protocol: VhostUserProtocolFeatures,
    pub memory: Memory,
    pub inflight: Option<Region>,
    /// For messages that we begin.
    pub back_channel: Option<OwnedFd>,
    /// The size of the disk when the client last asked.
    pub known_size: Option<u64>,
    /// Grows to the highest queue that the client names.
    pub slots: Vec<Slot>,
    /// That has been logged.
    has_short_queue: bool,
    /// The slots whose queues take requests.
    polled: Vec<usize>,
    /// The slots whose queues have completions to publish.
    unpublished: Vec<usize>,
}

impl Client {
    pub fn new(socket: OwnedFd, zero_copy: bool, port: &dyn Port) -> io::Result<Self> {
        Ok(Self {
            channel: Channel::new(socket, port)?,
            deferred: None,
            features: Features::default(),
            protocol: VhostUserProtocolFeatures::empty(),
            memory: Memory::new(zero_copy),
            inflight: None,
            back_channel: None,
            known_size: None,
            slots: Vec::new(),
            has_short_queue: false,
            polled: Vec::new(),
            unpublished: Vec::new(),
        })
    }

    pub fn close(mut self, port: &dyn Port) {
        self.slots.iter_mut().for_each(|slot| slot.drop_kick(port));
        self.channel.close(port);
    }

    /// Has the client read the configuration again, unless it knows this size.
    pub fn announce_size(&self, size: u64) {
        if let Some(socket) = self.back_channel.as_ref().filter(|_| self.known_size != Some(size)) {
            super::channel::announce_change(socket);
        }
    }

    pub fn is_drained(&self) -> bool {
        let stopping = self.slots.iter().filter(|slot| slot.stopping);
        stopping.filter_map(|slot| slot.queue.as_deref()).all(Queue::is_idle)
    }

    #[inline]
    pub fn is_stopping(&self, queue: usize) -> bool {
        self.slots.get(queue).is_none_or(|slot| slot.stopping)
    }

    /// One that has only just connected has not said yet.
    pub fn keeps_no_record(&self) -> bool {
        let has_said = !self.protocol.is_empty() || !self.slots.is_empty();
        (has_said && !self.protocol.contains(VhostUserProtocolFeatures::INFLIGHT_SHMFD))
            || (self.inflight.is_none() && !self.polled.is_empty())
    }

    pub fn has_messages(&self) -> bool {
        if self.deferred.is_some() { self.is_drained() } else { self.channel.is_ready() }
    }

    /// Starts and polls the queues that the messages so far call for.
    pub fn update_queues(&mut self, device: &mut Device, port: &dyn Port) {
        self.polled.clear();
        for index in 0..self.slots.len() {
            let slot = &self.slots[index];
            let enabled = slot.enabled || !self.features.enables_rings();
            let wanted = enabled && slot.kick.is_some() && !slot.stopping;
            let Some(addresses) = slot.addresses.filter(|_| wanted) else { continue };
            if slot.queue.is_none() {
                let started = self.start(index, addresses);
                let slot = &mut self.slots[index];
                match started {
                    Ok(queue) => slot.queue = Some(Box::new(queue)),
                    Err(error) => {
                        slot.report(index, error, device);
                        slot.drop_kick(port);
                        continue;
                    }
                }
                if slot.size < USUAL_QUEUE_SIZE.into()
                    && !std::mem::replace(&mut self.has_short_queue, true)
                {
                    device.warnings.warn(format_args!(
                        "a queue of under {USUAL_QUEUE_SIZE} entries can hang a guest that is short of memory"
                    ));
                }
                // The last router may have died between publishing and calling.
                slot.ring_call();
            }
            self.polled.push(index);
        }
    }

    fn start(&mut self, index: usize, at: Addresses) -> Result<Queue, QueueError> {
        let slot = &mut self.slots[index];
        let ring = Ring::new(&self.memory, at, slot.size, slot.base, self.features.event_idx())?;
        let record = self.inflight.as_ref().map(|region| region.record(index, ring.size()));
        Ok(Queue::new(index, ring, record.transpose()?, slot.unanswered.take()))
    }

    pub fn memory_changed(&mut self) {
        for slot in &mut self.slots {
            if let (Some(queue), Some(addresses)) = (&mut slot.queue, slot.addresses) {
                queue.remap(&self.memory, addresses);
            }
        }
    }

    /// Takes a batch from each queue. Returns whether any had requests.
    #[inline]
    pub fn serve(&mut self, device: &mut Device, port: &mut dyn Port) -> bool {
        let mut worked = false;
        for (position, &index) in self.polled.iter().enumerate() {
            if !device.has_room() {
                // The queues that went without come first next time.
                self.polled.rotate_left(position);
                break;
            }
            let slot = &mut self.slots[index];
            let Some(queue) = slot.queue.as_mut().filter(|queue| queue.has_requests()) else {
                continue;
            };
            worked = true;
            let was_listed = queue.has_unpublished();
            let result = queue.serve(device, &self.memory, self.features, port);
            if queue.has_unpublished() && !was_listed {
                self.unpublished.push(index);
            }
            if let Err(error) = result {
                slot.report(index, error, device);
            }
        }
        worked
    }

    #[inline]
    pub fn complete(&mut self, pending: &Pending, code: Code) {
        if let Some(queue) = &mut self.slots[pending.queue].queue {
            if !queue.has_unpublished() {
                self.unpublished.push(pending.queue);
            }
            queue.complete(pending, code);
        }
    }

    pub fn take_back(&mut self, pending: &Pending) {
        self.slots[pending.queue].queue.iter_mut().for_each(|queue| queue.take_back(pending));
    }

    #[inline]
    pub fn publish(&mut self) {
        for index in self.unpublished.drain(..) {
            let slot = &mut self.slots[index];
            if slot.queue.as_mut().is_some_and(|queue| queue.publish()) {
                slot.ring_call();
            }
        }
    }

    fn polled_queues(&self) -> impl Iterator<Item = &Queue> {
        self.polled.iter().filter_map(|&index| self.slots[index].queue.as_deref())
    }

    /// Requests that there is no room for are not work: a completion will wake the worker.
    pub fn prepare_to_sleep(&self, device: &Device) -> bool {
        self.polled_queues().for_each(|queue| queue.want_kicks(true));
        // Either the driver sees that we want a kick, or we see its request.
        fence(Ordering::SeqCst);
        let has_requests = device.has_room() && self.polled_queues().any(Queue::has_requests);
        !has_requests
            && !self.has_messages()
            && self.unpublished.is_empty()
            && !self.memory.is_cut_short()
    }

    pub fn awake(&self) {
        self.polled_queues().for_each(|queue| queue.want_kicks(false));
    }
}
