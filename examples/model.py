"""A small decoder-only Transformer for packed rows. It reads `inputs` as a prefix."""

from collections.abc import Mapping

import keras
import tensorflow as tf

Batch = Mapping[str, tf.Tensor]


def attention_mask(batch: Batch) -> tf.Tensor:
    """Returns, for each row, whether the token at one index may see that at another."""
    index = tf.range(tf.shape(batch["decoder_input_tokens"])[1])
    mask = (index[:, None] >= index[None, :])[None]
    if "decoder_causal_attention" in batch:  # The tokens of a prefix see each other.
        prefix = batch["decoder_causal_attention"] > 0
        mask |= prefix[:, :, None] & prefix[:, None, :]
    if "decoder_segment_ids" in batch:  # Examples that share a row do not.
        segments = batch["decoder_segment_ids"]
        mask &= segments[:, :, None] == segments[:, None, :]
    return mask


class Block(keras.layers.Layer):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.norms = [keras.layers.RMSNormalization() for _ in range(2)]
        self.attention = keras.layers.MultiHeadAttention(heads, width // heads)
        self.up = keras.layers.Dense(4 * width, "relu")
        self.down = keras.layers.Dense(width)

    def build(self, shape: tuple[int, ...]) -> None:
        for layer in (*self.norms, self.up):
            layer.build(shape)
        self.attention.build(shape, shape)
        self.down.build((*shape[:-1], self.up.units))

    def call(self, x: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
        normed = self.norms[0](x)
        x += self.attention(normed, normed, attention_mask=allowed)
        return x + self.down(self.up(self.norms[1](x)))


class Transformer(keras.Model):
    """Takes the features of `textmix.DecoderFeatureConverter`, packed or one example to a row."""

    def __init__(self, vocab_size: int, length: int, width: int, layers: int, heads: int = 2):
        super().__init__()
        self.tokens = keras.layers.Embedding(vocab_size, width)
        self.positions = keras.layers.Embedding(length, width)
        self.blocks = [Block(width, heads) for _ in range(layers)]
        self.norm = keras.layers.RMSNormalization()
        self.logits = keras.layers.Dense(vocab_size)
        for layer in (self.tokens, self.positions, *self.blocks, self.norm, self.logits):
            layer.build((None, length, width))
        self.built = True

    def call(self, batch: Batch) -> tf.Tensor:
        """Returns the last hidden state of each token."""
        tokens = batch["decoder_input_tokens"]
        allowed = attention_mask(batch)
        # In a packed row, positions start again at each example.
        positions = batch.get("decoder_positions", tf.range(tf.shape(tokens)[1]))
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, allowed)
        return self.norm(x)

    def row_losses(self, batch: Batch) -> tf.Tensor:
        """Returns each row's summed loss, in nats."""
        logits = self.logits(self(batch))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            batch["decoder_target_tokens"], logits
        )
        return tf.reduce_sum(losses * tf.cast(batch["decoder_loss_weights"], tf.float32), axis=1)

    def next_tokens(self, batch: Batch, indices: tf.Tensor) -> tf.Tensor:
        """Returns the likeliest token at one index of each row."""
        states = tf.gather(self(batch), indices, batch_dims=1)
        return tf.argmax(self.logits(states), axis=-1, output_type=tf.int32)
