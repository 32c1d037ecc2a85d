//! Which core a thread runs on. Redox's scheduler is left to decide that alone.

pub fn current() -> Option<usize> {
    None
}

#[derive(Default)]
pub struct Pin {}

impl Pin {
    pub fn set(&mut self, _core: Option<usize>) -> bool {
        false
    }
}
