//! NVMe commands that are mostly well-formed, for both transports to find data for.

use vblk_front::Request;

use crate::front::SIZE;
use crate::input::{Input, low};

/// CC, with the entry sizes.
pub const ENABLED: u64 = 0x46_0001;

/// Its data pointer is words 3 and 4.
pub type Command = [u64; 8];

pub fn command(opcode: u64, namespace: u64, dwords: [u64; 4]) -> Command {
    let [a, b, c, d] = dwords.map(|it| it & 0xffff_ffff);
    [opcode & 0xff | namespace << 32, 0, 0, 0, 0, b << 32 | a, d << 32 | c, 0]
}

fn with_id(mut command: Command, input: &mut Input) -> Command {
    command[0] |= (input.below(4) as u64) << 16;
    command
}

/// Disabled, enabled or shut down.
pub fn any_configuration(input: &mut Input) -> u64 {
    input.mostly(&[ENABLED, 0, ENABLED | 1 << 14])
}

/// Also returns how much data it has. With no input, it reads a block.
pub fn any_io(input: &mut Input, block_size: u64) -> (Command, u64) {
    let opcode = input.mostly(&[2, 2, 1, 1, 0, 5, 8, 9]);
    let blocks = input.mostly(&[1, 1, 2, 8, 24, 32, 256]).wrapping_sub(1) & 0xffff;
    let first = input.mostly(&[0, 0, 8, SIZE / block_size - 1]);
    let flags = input.pick(&[0, 0, 1 << 30, 1 << 25]);
    let (dwords, len) = match opcode {
        9 => ([blocks, 4, 0, 0], (blocks % 256 + 1) * 16),
        0 | 8 => ([first, first >> 32, flags | blocks, 0], 0),
        _ => ([first, first >> 32, flags | blocks, 0], (blocks + 1) * block_size),
    };
    (with_id(command(opcode, input.mostly(&[1]), dwords), input), len)
}

/// One of those that all transports have, and how much data it has.
pub fn any_admin(input: &mut Input) -> (Command, u64) {
    let namespace = input.mostly(&[0, 1, 0xffff_ffff]);
    let (opcode, dwords, len) = match input.below(8) {
        0 => (6, [input.mostly(&[0, 1, 2, 3]), 0, 0, 0], 4096),
        1 => {
            let last = input.mostly(&[3, 127, 1023, 3000]) & 0xffff;
            let page = input.mostly(&[1, 2, 3, 4, 5, 0x70]);
            (2, [page | last << 16, 0, input.mostly(&[0, 512]), 0], (last + 1) * 4)
        }
        2..5 => {
            let feature = input.mostly(&[1, 2, 4, 4, 5, 6, 7, 8, 9, 10, 11, 11]);
            (input.pick(&[9, 9, 10]), [feature, input.mostly(&[0, 2, 0x303, 0x1_0001]), 0, 0], 0)
        }
        5 => (8, [input.mostly(&[0, 1, 2]) | (input.below(4) as u64) << 16, 0, 0, 0], 0),
        _ => (input.mostly(&[0xc, 0xc, 0x18]), [0; 4], 0),
    };
    (with_id(command(opcode, namespace, dwords), input), len)
}

pub fn check(request: &Request) {
    let Request { op, offset, len, .. } = *request;
    let limit = if op.has_data() { 1 << 20 } else { SIZE };
    let is_inside = offset.checked_add(len).is_some_and(|end| end <= SIZE);
    assert!(is_inside && len <= limit && (offset | len).is_multiple_of(512), "{request:?}");
}

/// A little-endian field.
pub fn field(bytes: &[u8], offset: usize, len: usize) -> usize {
    low(bytes[offset..][..len].iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}
