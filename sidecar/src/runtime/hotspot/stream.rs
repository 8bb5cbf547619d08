//! HotSpot's compressed numbers (UNSIGNED5): up to five bytes, of which all but the last are high.

pub struct Stream<'a> {
    bytes: std::slice::Iter<'a, u8>,
    bias: u8,
}

impl<'a> Stream<'a> {
    const FIRST_HIGH_BYTE: u8 = 192;

    pub fn new(bytes: &'a [u8], bias: u8) -> Self {
        Self { bytes: bytes.iter(), bias }
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.bytes.next().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for place in 0..5 {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.bias)?) << (6 * place));
            if byte < Self::FIRST_HIGH_BYTE {
                break;
            }
        }
        Some(sum)
    }

    pub fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }
}
