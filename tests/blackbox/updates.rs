//! Exports, settings and sizes reach a running function by message.
