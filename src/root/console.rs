//! Questions on the kernel's console, before Redox has a terminal.
//!
//! Questions go to the log, which is shown on that console and on the screen. Answers come from
//! the serial port, as raw bytes.

use std::fs::File;
use std::io::{self, Read, Write};

use zeroize::Zeroizing;

const MAX_LINE: usize = 4096;
const BACKSPACE: u8 = 0x08;
const DELETE: u8 = 0x7f;
const CONTROL_U: u8 = 0x15;

pub struct Console<D = File> {
    device: D,
    /// The last line ended in a carriage return, so a line feed may still belong to it.
    is_after_return: bool,
}

impl Console {
    pub fn open() -> io::Result<Self> {
        let device = File::options().read(true).write(true).open("/scheme/debug/no-preserve")?;
        Ok(Self { device, is_after_return: false })
    }
}

impl<D: Read + Write> Console<D> {
    pub fn ask(&mut self, question: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.read_line(question, true)?).trim().into())
    }

    pub fn ask_secret(&mut self, question: &str) -> io::Result<Zeroizing<Vec<u8>>> {
        vblk_os::process::secret::expect_secrets();
        self.read_line(question, false)
    }

    fn read_line(&mut self, question: &str, echoes: bool) -> io::Result<Zeroizing<Vec<u8>>> {
        log::info!("{question}");
        let (mut line, mut byte) =
            (Zeroizing::new(Vec::with_capacity(MAX_LINE)), Zeroizing::new([0]));
        loop {
            self.device.read_exact(&mut *byte)?;
            let is_after_return = std::mem::replace(&mut self.is_after_return, byte[0] == b'\r');
            let mut echo = &byte[..];
            match byte[0] {
                b'\n' if is_after_return => continue,
                b'\n' | b'\r' => return self.device.write_all(b"\n").map(|()| line),
                BACKSPACE | DELETE => {
                    // A character of UTF-8 ends in any number of bytes of the form 10xxxxxx.
                    while line.pop().is_some_and(|last| last & 0xc0 == 0x80) {}
                    echo = b"\x08 \x08";
                }
                CONTROL_U => {
                    line.clear();
                    echo = b"\n";
                }
                _ if line.len() == MAX_LINE => continue,
                other => line.push(other),
            }
            if echoes {
                self.device.write_all(echo)?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn lines_end_and_are_edited_as_on_a_terminal_and_a_secret_is_not_shown() {
        let (device, mut user) = UnixStream::pair().unwrap();
        let mut console = Console { device, is_after_return: false };
        user.write_all("no\x15sé\x7fecret \r\n\r yes\n".as_bytes()).unwrap();
        assert_eq!(**console.ask_secret("").unwrap(), *b"secret ");
        assert_eq!([(); 2].map(|()| console.ask("").unwrap()), ["", "yes"]);
        drop(console);
        assert_eq!(io::read_to_string(user).unwrap(), "\n\n yes\n");
    }
}
