//! A connected client: what it has set up, and the polling of the queues that it has started.
//!
//! A queue starts as soon as it is described and enabled, without waiting for a kick, and is
//! polled from then on. So it does not matter when, or to which router, the kick was sent.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, fence};

use vhost::vhost_user::VhostUserProtocolFeatures;

use super::block::{Code, Features, USUAL_QUEUE_SIZE};
use super::inflight::Region;
use super::message::{self, Message};
use super::queue::{Pending, Queue};
use super::slot::Slot;
use super::{Device, SOCKET};
use crate::Port;
use crate::guest_memory::Memory;
use crate::vmm::{Channel, Connection, Held, Seat};

pub struct Client {
    pub channel: Channel,
    /// A message that waits for the slots that are `stopping`. None is read behind it, and it is
    /// not committed, so the next router reads it again.
    pub deferred: Option<Message>,
    pub features: Features,
    pub protocol: VhostUserProtocolFeatures,
    pub memory: Memory,
    pub inflight: Option<Region>,
    /// Made when a queue starts without `inflight`.
    pub own_region: Option<Region>,
    /// For messages that we begin.
    pub back_channel: Option<Held<OwnedFd>>,
    /// The size of the disk when the client last asked.
    pub known_size: Option<u64>,
    /// Grows to the highest queue that the client names.
    pub slots: Vec<Slot>,
    /// That has been logged.
    has_short_queue: bool,
    /// The last router's unanswered requests may not all have been submitted again. Messages wait
    /// for that, or one that stops a queue would be answered ahead of them.
    is_taking_over: bool,
    /// The slots whose queues take requests.
    polled: Vec<usize>,
    /// The slots whose queues have completions to publish.
    unpublished: Vec<usize>,
}

impl Client {
    pub fn new(connection: Connection, zero_copy: bool, port: &dyn Port) -> io::Result<Self> {
        Ok(Self {
            channel: Channel::open(connection, message::framing, SOCKET, port)?,
            deferred: None,
            features: Features::default(),
            protocol: VhostUserProtocolFeatures::empty(),
            memory: Memory::new(zero_copy),
            inflight: None,
            own_region: None,
            back_channel: None,
            known_size: None,
            slots: Vec::new(),
            has_short_queue: false,
            is_taking_over: true,
            polled: Vec::new(),
            unpublished: Vec::new(),
        })
    }

    pub fn close(mut self, seat: &mut Seat, port: &dyn Port) {
        self.slots.iter_mut().for_each(|slot| slot.drop_kick(port));
        self.channel.close(seat, port);
    }

    /// Has the client read the configuration again, unless it knows this size.
    pub fn announce_size(&self, size: u64) {
        if let Some(socket) = self.back_channel.as_ref().filter(|_| self.known_size != Some(size)) {
            message::announce_change(&socket.handle);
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

    /// Whether messages have to wait for another turn's worth of the last router's requests.
    #[inline]
    pub fn is_taking_over(&mut self, device: &Device) -> bool {
        self.is_taking_over =
            self.is_taking_over && device.has_room() && self.polled_queues().any(Queue::can_replay);
        self.is_taking_over
    }

    pub fn has_messages(&self) -> bool {
        if self.deferred.is_some() { self.is_drained() } else { self.channel.is_ready() }
    }

    /// Starts and polls the queues that the messages so far call for.
    pub fn update_queues(&mut self, device: &mut Device, port: &dyn Port) -> io::Result<()> {
        self.polled.clear();
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            slot.resume(index, &self.memory, self.features.event_idx());
            let enabled = slot.settings.enabled || !self.features.enables_rings();
            let is_described = slot.kick.is_some() && slot.settings.addresses.is_some();
            if !enabled || !is_described || slot.stopping {
                continue;
            }
            if slot.started.is_none() {
                self.start(index, device, port)?;
            }
            if self.slots[index].queue.is_some() {
                self.polled.push(index);
            }
        }
        Ok(())
    }

    fn start(&mut self, index: usize, device: &mut Device, port: &dyn Port) -> io::Result<()> {
        let region = match self.inflight.as_ref().or(self.own_region.as_ref()) {
            Some(region) => region,
            None => self.own_region.insert(Region::create_own(&self.channel.handles, port)?),
        };
        let slot = &mut self.slots[index];
        let started = slot.start(index, region.clone(), &self.memory, self.features.event_idx());
        if let Err(error) = started {
            slot.report(index, error, device);
            slot.drop_kick(port);
        } else if slot.settings.size < USUAL_QUEUE_SIZE.into() && !self.has_short_queue {
            self.has_short_queue = true;
            device.warnings.warn(format_args!(
                "a queue of under {USUAL_QUEUE_SIZE} entries can hang a guest that is short of memory"
            ));
        }
        Ok(())
    }

    pub fn memory_changed(&mut self) {
        for slot in &mut self.slots {
            if let (Some(queue), Some(addresses)) = (&mut slot.queue, slot.settings.addresses) {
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
