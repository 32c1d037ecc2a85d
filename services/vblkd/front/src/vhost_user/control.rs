//! What each of "Front-end message types" does.
//!
//! A message that stops a queue is carried out only once that queue is idle, because the client
//! may reuse the queue's memory as soon as it has the answer. A message that fails is refused if
//! the client asked to be told, and otherwise costs it the connection.

use std::ops::Range;
use std::os::fd::OwnedFd;

use vblk_os::{Interest, Interrupt};
use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
use vhost::vhost_user::message::{
    FrontendReq as Req, VhostUserConfig, VhostUserMemory, VhostUserMemoryRegion,
    VhostUserSingleMemoryRegion, VhostUserVringAddr, VhostUserVringState,
};
use vm_memory::ByteValued;
use zerocopy::{FromBytes, IntoBytes};

use super::block::{self, Features};
use super::channel::{Message, parse};
use super::client::{Client, Slot};
use super::error::Error;
use super::inflight::{Description, Region};
use super::ring::Addresses;
use super::{Device, KICK};
use crate::Port;
use crate::guest_memory::{self, MAX_REGIONS, UserAddress};

const PROTOCOL: Protocol = Protocol::MQ
    .union(Protocol::REPLY_ACK)
    .union(Protocol::CONFIG)
    .union(Protocol::BACKEND_REQ)
    .union(Protocol::INFLIGHT_SHMFD)
    .union(Protocol::RESET_DEVICE)
    .union(Protocol::CONFIGURE_MEM_SLOTS);

/// The most messages that are handled in a turn.
const BATCH: usize = 8;
/// Set beside the queue's index in a message that comes without its handle.
const NO_HANDLE: u64 = 0x100;

/// Where virtio-mmio has the configuration. cloud-hypervisor before v51 counts its offsets from
/// there. The configuration is at most this long, so no other client's offset is as high.
const MMIO_CONFIG: u32 = 0x100;

enum Reply {
    /// Sent only if the client asked for it.
    Ack {
        succeeded: bool,
    },
    Body(Vec<u8>, Option<OwnedFd>),
}

impl Reply {
    fn number(value: u64) -> Self {
        Self::Body(value.to_ne_bytes().into(), None)
    }
}

impl Client {
    /// Handles the messages that have arrived. An error ends the connection.
    pub fn converse(&mut self, device: &mut Device, port: &dyn Port) -> Result<(), Error> {
        for _ in 0..BATCH {
            let mut message = match self.deferred.take() {
                Some(message) => message,
                None => match self.channel.receive()? {
                    Some(message) => message,
                    None => break,
                },
            };
            let stops = self.stopped_by(&message);
            self.slots[stops.clone()].iter_mut().for_each(|slot| slot.stopping = true);
            if !self.is_drained() {
                self.deferred = Some(message);
                self.update_queues(device, port);
                break;
            }
            self.slots[stops].iter_mut().for_each(|slot| slot.stop(port));
            let result = self.query(&message, device).transpose().unwrap_or_else(|| {
                self.command(&mut message, device, port).or_else(|error| {
                    if !self.wants_ack(&message) {
                        return Err(error);
                    }
                    device.warnings.warn(Error::Failed(message.request, error.into()));
                    Ok(Reply::Ack { succeeded: false })
                })
            });
            let reply = result.map_err(|error| Error::Failed(message.request, error.into()))?;
            self.update_queues(device, port);
            self.send(&message, reply)?;
        }
        Ok(())
    }

    fn wants_ack(&self, message: &Message) -> bool {
        message.needs_ack && self.protocol.contains(Protocol::REPLY_ACK)
    }

    fn send(&mut self, message: &Message, reply: Reply) -> Result<(), Error> {
        match reply {
            Reply::Body(body, handle) => self.channel.reply(message.request, &body, handle),
            Reply::Ack { succeeded } if self.wants_ack(message) => {
                self.channel.reply(message.request, &u64::from(!succeeded).to_ne_bytes(), None)
            }
            Reply::Ack { .. } => Ok(()),
        }
    }

    /// The slots that have to stop before `message` is carried out.
    fn stopped_by(&self, message: &Message) -> Range<usize> {
        let Ok(index) = parse::<u32>(&message.body).map(|index| index as usize) else {
            let resets = matches!(message.request, Req::RESET_OWNER | Req::RESET_DEVICE);
            return if resets { 0..self.slots.len() } else { 0..0 };
        };
        let stops = self.slots.get(index).is_some_and(|slot| match message.request {
            Req::GET_VRING_BASE => true,
            Req::SET_VRING_NUM | Req::SET_VRING_BASE => slot.queue.is_some(),
            Req::SET_VRING_ADDR => {
                slot.queue.is_some() && slot.addresses != ring_addresses(message).ok()
            }
            _ => false,
        });
        if stops { index..index + 1 } else { 0..0 }
    }

    fn slot(&mut self, index: u32, device: &Device) -> Result<&mut Slot, Error> {
        if index >= device.disk.queues.into() {
            return Err(Error::NoSuchQueue(index));
        }
        let index = index as usize;
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, Slot::default);
        }
        Ok(&mut self.slots[index])
    }

    /// Answers a message that has a reply of its own, and so no way to be refused.
    fn query(&mut self, message: &Message, device: &Device) -> Result<Option<Reply>, Error> {
        let body = &message.body;
        Ok(Some(match message.request {
            Req::GET_FEATURES => Reply::number(Features::offered(&device.disk).0),
            Req::GET_PROTOCOL_FEATURES => Reply::number(PROTOCOL.bits()),
            Req::GET_QUEUE_NUM => Reply::number(device.disk.queues.into()),
            Req::GET_MAX_MEM_SLOTS => Reply::number(MAX_REGIONS as u64),
            Req::GET_VRING_BASE => {
                let mut state: VhostUserVringState = parse(body)?;
                state.num = self.slot(state.index, device)?.base.into();
                Reply::Body(state.as_slice().into(), None)
            }
            Req::GET_CONFIG => {
                let config: VhostUserConfig = parse(body)?;
                let mut reply = body.clone();
                let space = &mut reply[size_of::<VhostUserConfig>()..];
                if space.len() != config.size as usize {
                    return Err(Error::Malformed);
                }
                let offset = config.offset.checked_sub(MMIO_CONFIG).unwrap_or(config.offset);
                block::read_config(&device.disk, offset as usize, space);
                self.known_size = Some(device.disk.size);
                Reply::Body(reply, None)
            }
            Req::GET_INFLIGHT_FD => {
                let mut description = inflight_description(message)?;
                let file = Region::create(&mut description)?;
                Reply::Body(description.as_bytes().into(), Some(file))
            }
            _ => return Ok(None),
        }))
    }

    fn command(
        &mut self,
        message: &mut Message,
        device: &Device,
        port: &dyn Port,
    ) -> Result<Reply, Error> {
        match message.request {
            Req::SET_OWNER => {}
            // A VMM may pass on features that it implements itself, or that the disk had before
            // it was made read-only.
            Req::SET_FEATURES => {
                self.features = Features(chosen(message, !Features::INCOMPATIBLE)?);
            }
            Req::SET_PROTOCOL_FEATURES => {
                self.protocol = Protocol::from_bits_truncate(chosen(message, PROTOCOL.bits())?);
            }
            // Memory and call handles stay: QEMU does not send them again.
            Req::RESET_OWNER | Req::RESET_DEVICE if message.body.is_empty() => {
                for slot in &mut self.slots {
                    (slot.base, slot.addresses, slot.enabled) = (0, None, false);
                    slot.unanswered.iter_mut().for_each(|it| it.heads.clear());
                }
                self.inflight = None;
            }
            // No field is writable. A guest can provoke this, so it must not end the connection.
            Req::SET_CONFIG => return Ok(Reply::Ack { succeeded: false }),
            Req::SET_BACKEND_REQ_FD => self.back_channel = Some(message.one_handle()?),
            Req::SET_INFLIGHT_FD => {
                let file = message.one_handle()?;
                self.inflight =
                    Some(Region::map(&inflight_description(message)?, &file, &self.memory)?);
            }
            Req::SET_MEM_TABLE | Req::ADD_MEM_REG | Req::REM_MEM_REG => {
                self.change_memory(message)?;
                self.memory_changed();
            }
            Req::SET_VRING_NUM | Req::SET_VRING_BASE | Req::SET_VRING_ENABLE => {
                let VhostUserVringState { index, num } = parse(&message.body)?;
                let slot = self.slot(index, device)?;
                match message.request {
                    Req::SET_VRING_NUM => slot.size = num,
                    Req::SET_VRING_BASE => slot.base = num.try_into().or(Err(Error::Malformed))?,
                    _ => slot.enabled = num != 0,
                }
            }
            Req::SET_VRING_ADDR => {
                let addresses = ring_addresses(message)?;
                self.slot(parse(&message.body)?, device)?.addresses = Some(addresses);
            }
            Req::SET_VRING_KICK | Req::SET_VRING_CALL | Req::SET_VRING_ERR => {
                self.set_handle(message, device, port)?;
            }
            _ => return Err(Error::Unsupported),
        }
        Ok(Reply::Ack { succeeded: true })
    }

    fn change_memory(&mut self, message: &mut Message) -> Result<(), Error> {
        if message.request != Req::SET_MEM_TABLE {
            let region: VhostUserSingleMemoryRegion = parse(&message.body)?;
            return match message.request {
                Req::ADD_MEM_REG => {
                    Ok(self.memory.add(place_of(&region), &message.one_handle()?)?)
                }
                // Some clients attach the region's file here too, and some do not.
                _ => self.memory.remove(place_of(&region)).then_some(()).ok_or(Error::NoSuchRegion),
            };
        }
        let table: VhostUserMemory = parse(&message.body)?;
        if table.num_regions as usize != message.handles.len() {
            return Err(Error::Handles);
        }
        let mut regions = &message.body[size_of::<VhostUserMemory>()..];
        let mut memory = self.memory.emptied();
        for file in &message.handles {
            memory.add(place_of(&parse(regions)?), file)?;
            regions = &regions[size_of::<VhostUserMemoryRegion>()..];
        }
        self.memory = memory;
        Ok(())
    }

    fn set_handle(
        &mut self,
        message: &mut Message,
        device: &Device,
        port: &dyn Port,
    ) -> Result<(), Error> {
        let value: u64 = parse(&message.body)?;
        let slot = self.slot(value.to_le_bytes()[0].into(), device)?;
        let handle = (value & NO_HANDLE == 0).then(|| message.one_handle()).transpose()?;
        if message.request == Req::SET_VRING_KICK {
            // A queue without a kick would have to be polled even when all is idle.
            let kick = handle.ok_or(Error::Unsupported)?;
            port.poller().add(&kick, port.key(KICK), Interest::Edge)?;
            slot.drop_kick(port);
            slot.kick = Some(kick);
            // QEMU ignores the news while its device is stopped, and does not ask after a reconnect.
            if value == 0 {
                self.announce_size(device.disk.size);
            }
            return Ok(());
        }
        if let Some(handle) = &handle {
            rustix::io::ioctl_fionbio(handle, true)?;
        }
        if message.request == Req::SET_VRING_ERR {
            slot.error = handle.map(Interrupt);
        } else {
            slot.call = handle.map(Interrupt);
            if slot.queue.is_some() {
                // The client may have stopped listening to the old handle before we last rang it.
                slot.ring_call();
            }
        }
        Ok(())
    }
}

fn place_of(region: &VhostUserMemoryRegion) -> guest_memory::Region {
    guest_memory::Region {
        address: region.guest_phys_addr,
        len: region.memory_size,
        user: region.user_addr,
        offset: region.mmap_offset,
    }
}

fn chosen(message: &Message, offered: u64) -> Result<u64, Error> {
    let bits: u64 = parse(&message.body)?;
    if bits & !offered == 0 { Ok(bits) } else { Err(Error::Features(bits & !offered)) }
}

fn ring_addresses(message: &Message) -> Result<Addresses, Error> {
    let at: VhostUserVringAddr = parse(&message.body)?;
    Ok(Addresses {
        descriptors: UserAddress(at.descriptor),
        available: UserAddress(at.available),
        used: UserAddress(at.used),
    })
}

fn inflight_description(message: &Message) -> Result<Description, Error> {
    Description::read_from_bytes(&message.body).map_err(|_| Error::Malformed)
}
