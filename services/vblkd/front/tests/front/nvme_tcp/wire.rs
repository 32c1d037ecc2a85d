//! Commands, statuses and PDUs, spelt out from the specifications.

pub const NQN: &str = "nqn.2014-08.org.nvmexpress:uuid:00000000-0000-0000-0000-000000000001";
pub const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

pub const FLUSH: u8 = 0;
pub const WRITE: u8 = 1;
pub const READ: u8 = 2;
pub const COMPARE: u8 = 5;
pub const WRITE_ZEROES: u8 = 8;
pub const DATASET_MANAGEMENT: u8 = 9;

pub const GET_LOG_PAGE: u8 = 2;
pub const IDENTIFY: u8 = 6;
pub const ABORT: u8 = 8;
pub const SET_FEATURES: u8 = 9;
pub const ASYNC_EVENT: u8 = 0xc;
pub const KEEP_ALIVE: u8 = 0x18;

pub const CC: u32 = 0x14;
pub const CSTS: u32 = 0x1c;
pub const ENABLED: u32 = 0x46_0001;

pub const INVALID_OPCODE: u16 = 1;
pub const INVALID_FIELD: u16 = 2;
pub const SEQUENCE_ERROR: u16 = 0xc;
pub const INVALID_PARAMETERS: u16 = 0x182;

pub const H2C_TERM: u8 = 2;
pub const C2H_TERM: u8 = 3;
pub const CAPSULE: u8 = 4;
pub const RESPONSE: u8 = 5;
pub const H2C_DATA: u8 = 6;
pub const C2H_DATA: u8 = 7;
pub const R2T: u8 = 9;

pub fn number(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
}

pub fn le32(value: usize) -> [u8; 4] {
    u32::try_from(value).unwrap().to_le_bytes()
}

/// CRC-32C, bit by bit.
pub fn digest(bytes: &[u8]) -> [u8; 4] {
    let step = |sum: u32, _| sum >> 1 ^ (0x82f6_3b78 * (sum & 1));
    (!bytes.iter().fold(!0, |sum, &byte| (0..8).fold(sum ^ u32::from(byte), step))).to_le_bytes()
}

pub trait Patch {
    fn with(self, offset: usize, bytes: &[u8]) -> Self;
}

impl Patch for Vec<u8> {
    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }
}

/// `dwords` are those from 10 on. The transport is to move `len` bytes.
pub fn command(opcode: u8, namespace: u8, dwords: &[u32], len: usize) -> Vec<u8> {
    let dwords: Vec<_> = dwords.iter().flat_map(|it| it.to_le_bytes()).collect();
    let start = [opcode, 0x40, 0, 0, namespace];
    vec![0; 64].with(0, &start).with(32, &le32(len)).with(39, &[0x5a]).with(40, &dwords)
}

pub fn admin(opcode: u8, dwords: &[u32]) -> Vec<u8> {
    command(opcode, 0, dwords, 0)
}

pub fn identify() -> Vec<u8> {
    command(IDENTIFY, 0, &[1], 4096)
}

pub fn log_page(page: u32, offset: u32, len: u16) -> Vec<u8> {
    command(GET_LOG_PAGE, 0, &[page | u32::from(len / 4 - 1) << 16, 0, offset], len.into())
}

pub fn blocks(opcode: u8, first: u32, len: usize) -> Vec<u8> {
    command(opcode, 1, &[first], len).with(48, &le32(len / 512 - 1))
}

pub fn in_capsule(command: Vec<u8>) -> Vec<u8> {
    command.with(39, &[1])
}

/// A Connect for 128 entries, without a keep-alive timer.
pub fn connect(queue: u16) -> Vec<u8> {
    in_capsule(command(0x7f, 1, &[u32::from(queue) << 16, 127], 1024))
}

pub fn names(controller: u16, subsystem: &str) -> Vec<u8> {
    let data = vec![0; 1024].with(0, &[7; 16]).with(16, &controller.to_le_bytes());
    data.with(256, subsystem.as_bytes()).with(512, b"nqn.2014-08.org.example:host")
}

pub fn greeting(digests: u8, alignment: u8) -> Vec<u8> {
    vec![0; 128].with(2, &[128, 0, 128]).with(10, &[alignment, digests])
}

pub fn pdu(digests: u8, kind: u8, flags: u8, rest: &[u8], data: &[u8]) -> Vec<u8> {
    let digests = digests & if data.is_empty() { 1 } else { 3 };
    let [of_header, of_data] = [1, 2].map(|bit| if digests & bit == 0 { 0 } else { 4 });
    let start = 8 + rest.len() + of_header;
    let offset = if data.is_empty() { 0 } else { le32(start)[0] };
    let common = [kind, flags | digests, le32(8 + rest.len())[0], offset];
    let header = [&common, &le32(start + data.len() + of_data), rest].concat();
    let data_digest = if of_data == 0 { [0; 4] } else { digest(data) };
    [&header, &digest(&header)[..of_header], data, &data_digest[..of_data]].concat()
}
