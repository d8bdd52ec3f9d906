"""bitsandbytes' 4-bit kernel as it runs with AVX-512, on any CPU."""

from ctypes import c_longlong, c_void_p

KERNEL = "cdequantize_blockwise_cpu_nf4_fp32"


def scale_by_row(monkeypatch):
    """Puts it in the place of the real one, and of our workaround. A curve that the real one gave holds it true."""
    from finetune.model.weights.quantized import bnb

    library = bnb.cextension.lib
    real = library[KERNEL]

    def kernel(data, scales, output, blocksize, rows, columns):
        width = columns.value
        if width % 16:
            return real(data, scales, output, blocksize, rows, columns)
        row_bytes = [(data, width // 2), (scales, 4 * (width // blocksize.value)), (output, 4 * width)]
        for row in range(rows.value):
            real(*(c_void_p(start.value + row * size) for start, size in row_bytes), blocksize, c_longlong(1), columns)

    monkeypatch.setattr(library, KERNEL, kernel)
    return library
