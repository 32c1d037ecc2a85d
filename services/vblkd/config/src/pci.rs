//! How drives, and the parts of them, are spelled.

/// Turns `01:00.0` or `0000:01:00.0`, in either case, into the system's own spelling.
pub fn parse_pci_address(text: &str) -> Result<String, String> {
    let parse = || {
        let hex = |digits: &str| {
            u32::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
        };
        let (place, function) = text.trim().split_once('.')?;
        let (domain, bus, slot) = match place.split(':').map(hex).collect::<Option<Vec<_>>>()?[..] {
            [bus, slot] => (0, bus, slot),
            [domain, bus, slot] => (domain, bus, slot),
            _ => return None,
        };
        let function = hex(function).filter(|function| *function < 8 && slot < 32 && bus < 256)?;
        Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}"))
    };
    parse().ok_or_else(|| format!("{text:?} is not a PCI address, such as 0000:01:00.0"))
}

/// Whether this is `NAMESPACE` or `NAMESPACEpPARTITION`. Each has one spelling, so that two
/// names never mean the same blocks.
pub(crate) fn is_export(text: &str) -> bool {
    let number = |digits: &str| {
        digits.parse().is_ok_and(|it: u32| it.to_string() == digits && (1..u32::MAX).contains(&it))
    };
    text.splitn(2, 'p').all(number)
}
