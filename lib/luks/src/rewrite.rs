//! Changes the key slots of a LUKS2 header.
//!
//! The JSON is edited as it was found, so that tokens, flags and whatever else we do not know
//! stay as they are. One copy is whole while the other is written, and the newer one counts.

use serde_json::{Map, Value, json};

use super::header::{Step, disjoint};
use super::key_slot::KeySlot;
use super::luks2::{Header, MAX_SLOTS};
use super::metadata::Slot;
use super::{BLOCK, Error};

/// Parsed, each part of the JSON takes up to hundreds of bytes. 32 slots have some 600 parts.
const MAX_PARTS: usize = 20_000;

impl Header {
    fn areas(&self) -> Result<Vec<std::ops::Range<u64>>, Error> {
        let areas = self.metadata.keyslots.values().map(|slot| &slot.area);
        disjoint(areas.map(|area| area.offset.0..area.offset.0.saturating_add(area.size.0)))
    }

    /// The first place where `size` bytes belong to no slot.
    pub fn free_area(&self, size: u64) -> Result<u64, Error> {
        let mut offset = 2 * self.size;
        for area in self.areas()? {
            if offset + size > area.start {
                offset = offset.max(area.end.next_multiple_of(BLOCK as u64));
            }
        }
        if offset + size > self.slots_end()? {
            return Err(Error::NoRoom("key slot area"));
        }
        Ok(offset)
    }

    /// The writes that add a slot and drop the slots `gone`, at one instant. If it does both, the
    /// new slot takes the number, the priority and the tokens of the first that goes.
    pub fn change(
        &self,
        added: Option<&KeySlot>,
        mut gone: &[u8],
        mut random: impl FnMut(&mut [u8]),
    ) -> Result<[Step; 2], Error> {
        if let Some(error) = &self.unread {
            return Err(error.clone());
        }
        self.areas()?;
        if self.json.iter().filter(|byte| b"{[,".contains(byte)).count() > MAX_PARTS {
            let refused = format!("changing a header whose JSON has over {MAX_PARTS} parts");
            return Err(Error::Unsupported(refused));
        }
        let mut json: Value = serde_json::from_slice(&self.json).map_err(|_| misshapen())?;
        if let Some(slot) = added {
            let mut entry = json!(Slot::new(slot));
            if let Some(number) = gone.split_off_first() {
                object(&mut json, &format!("/keyslots/{number}"))?.append(object(&mut entry, "")?);
            } else {
                let number = self.free_number()?.to_string();
                object(&mut json, "/keyslots")?.insert(number.clone(), entry);
                let bound = json.pointer_mut(&format!("/digests/{}/keyslots", self.digest()?.0));
                bound.and_then(Value::as_array_mut).ok_or_else(misshapen)?.push(number.into());
            }
        }
        for number in gone.iter().map(u8::to_string) {
            object(&mut json, "/keyslots")?.remove(&number);
            for users in ["/digests", "/tokens"] {
                let users = object(&mut json, users)?.values_mut();
                let lists = users.filter_map(|user| user.get_mut("keyslots")?.as_array_mut());
                lists.for_each(|list| list.retain(|it| *it != number));
            }
        }
        let json = json.to_string().into_bytes();
        let seqid = self.binary.seqid.get().checked_add(1);
        let seqid = seqid.ok_or_else(|| Error::invalid("its sequence number is at its end"))?;
        let mut copy = |offset| -> Result<_, Error> {
            Ok(Step { offset, bytes: self.binary.encode(offset, seqid, &json, &mut random)? })
        };
        // The other copy may be old or damaged, so it goes first.
        let order = [self.size - self.offset, self.offset];
        Ok([copy(order[0])?, copy(order[1])?])
    }

    fn free_number(&self) -> Result<u8, Error> {
        let slots = &self.metadata.keyslots;
        let free = (0..MAX_SLOTS).find(|number| !slots.contains_key(number));
        free.filter(|_| slots.len() < MAX_SLOTS.into()).ok_or(Error::NoRoom("32 key slots"))
    }
}

fn object<'a>(json: &'a mut Value, pointer: &str) -> Result<&'a mut Map<String, Value>, Error> {
    json.pointer_mut(pointer).and_then(Value::as_object_mut).ok_or_else(misshapen)
}

fn misshapen() -> Error {
    Error::invalid("its JSON is not laid out as the specification says")
}
