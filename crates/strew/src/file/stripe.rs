//! The Reed-Solomon code of one stripe. No I/O.
//!
//! A shard starts with its index. Equal chunks, such as those of a run of zeros, would otherwise be
//! one sample, and their stripe would depend on the holders of that sample alone.

use bytes::Bytes;
use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};

use super::layout::{FileFormat, Stripe};

impl Stripe {
    /// Returns the data shards of `data`, and then its parity shards.
    pub(super) fn encode_shards(&self, data: &[u8]) -> Vec<Bytes> {
        if self.format == FileFormat::Plain {
            return data.chunks(self.chunk_size).map(Bytes::copy_from_slice).collect();
        }
        let shard_size = self.get_shard_size(0);
        let mut buffer = vec![0; self.count_shards() * shard_size];
        let mut encode = || {
            let mut encoder =
                ReedSolomonEncoder::new(self.data_count, self.parity_count, self.chunk_size)?;
            let mut shards =
                buffer.chunks_mut(shard_size).zip(0..=u8::MAX).map(|(shard, index)| {
                    shard[0] = index;
                    &mut shard[1..]
                });
            for (chunk, shard) in data.chunks(self.chunk_size).zip(&mut shards) {
                shard[..chunk.len()].copy_from_slice(chunk);
                encoder.add_original_shard(shard)?;
            }
            let result = encoder.encode()?;
            result
                .recovery_iter()
                .zip(shards)
                .for_each(|(parity, shard)| shard.copy_from_slice(parity));
            Ok::<_, reed_solomon_simd::Error>(())
        };
        encode().expect("the code supports the shape of every stripe");
        let buffer = Bytes::from(buffer);
        buffer.chunks(shard_size).map(|shard| buffer.slice_ref(shard)).collect()
    }

    /// Computes the missing data shards. `shards` must have `data_count` values of the right size.
    /// The caller verifies the results, since the parity may be forged.
    pub(super) fn restore_shards(&self, shards: &[Option<Bytes>]) -> Option<Vec<(usize, Bytes)>> {
        let mut decoder =
            ReedSolomonDecoder::new(self.data_count, self.parity_count, self.chunk_size).ok()?;
        for (index, shard) in shards.iter().enumerate() {
            match (shard, index.checked_sub(self.data_count)) {
                (Some(shard), None) => decoder.add_original_shard(index, &shard[1..]).ok()?,
                (Some(shard), Some(index)) => {
                    decoder.add_recovery_shard(index, &shard[1..]).ok()?
                }
                (None, _) => {}
            }
        }
        let add_index =
            |(index, chunk): (usize, &[u8])| (index, [&[index as u8], chunk].concat().into());
        Some(decoder.decode().ok()?.restored_original_iter().map(add_index).collect())
    }

    /// The bytes of the layer in a data shard, with any padding.
    pub(super) fn get_chunk<'a>(&self, shard: &'a [u8]) -> &'a [u8] {
        &shard[usize::from(self.format != FileFormat::Plain)..]
    }
}
