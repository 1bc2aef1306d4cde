//! Notices to the kernel. They are written here because fuser hides whether the kernel had the inode or
//! the name, which is how we learn that a reply has arrived.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::os::fd::{AsRawFd, OwnedFd};

use bytes::BufMut;
use fuser::INodeNo;

const HEADER_BYTES: usize = 16;
const INVALIDATE_INODE: i32 = 2;
const INVALIDATE_ENTRY: i32 = 3;
const STORE: i32 = 4;
/// Makes the kernel look the name up again, and leaves mounts and open files on it alone.
const EXPIRE_ONLY: u32 = 1;

fn header(code: i32, body_bytes: usize) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    let mut fields = &mut header[..];
    fields.put_u32_ne((HEADER_BYTES + body_bytes) as u32);
    fields.put_i32_ne(code);
    header
}

pub(crate) struct Notices(File);

impl Notices {
    pub(crate) fn new(device: OwnedFd) -> Self {
        Self(device.into())
    }

    /// Drops the attributes and, unless `offset` is negative, the pages of a range.
    pub(crate) fn inode(&self, node: INodeNo, offset: i64, length: i64) -> io::Result<()> {
        let fields = [node.0.to_ne_bytes(), offset.to_ne_bytes(), length.to_ne_bytes()];
        self.send(INVALIDATE_INODE, fields.as_flattened())
    }

    /// Blocks while the directory is locked.
    pub(crate) fn name(&self, dir: INodeNo, name: &[u8], expire_only: bool) -> io::Result<()> {
        let mut body = Vec::with_capacity(17 + name.len());
        body.put_u64_ne(dir.0);
        body.put_u32_ne(name.len() as u32);
        body.put_u32_ne(if expire_only { EXPIRE_ONLY } else { 0 });
        body.put_slice(name);
        body.put_u8(0);
        self.send(INVALIDATE_ENTRY, &body)
    }

    /// Makes a file's size at least `size`, which is not 0. It then blocks while the last page is
    /// locked.
    ///
    /// The notice stores the last byte. The kernel sets the size before it copies that byte, so we
    /// give it no memory to copy from, and no page changes.
    #[expect(unsafe_code)]
    pub(crate) fn raise_size(&self, node: INodeNo, size: u64) -> io::Result<()> {
        let mut message = header(STORE, 24 + 1).to_vec();
        message.put_u64_ne(node.0);
        message.put_u64_ne(size - 1);
        message.put_u32_ne(1);
        message.put_u32_ne(0);
        let parts = [
            libc::iovec { iov_base: message.as_mut_ptr().cast(), iov_len: message.len() },
            libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 1 },
        ];
        // SAFETY: `writev` only reads, `parts` and `message` outlive it, and the kernel answers an
        // address that it cannot read with an error.
        let written = unsafe { libc::writev(self.0.as_raw_fd(), parts.as_ptr(), 2) };
        match io::Error::last_os_error() {
            error if written < 0 && error.raw_os_error() != Some(libc::EFAULT) => Err(error),
            _ => Ok(()),
        }
    }

    fn send(&self, code: i32, body: &[u8]) -> io::Result<()> {
        let header = header(code, body.len());
        (&self.0).write_vectored(&[IoSlice::new(&header), IoSlice::new(body)]).map(drop)
    }
}
