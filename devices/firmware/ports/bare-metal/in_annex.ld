/* This comes before image.ld, and puts all but the vector table in the chip's annex. */
MEMORY {
    FLASH (rx) : ORIGIN = image_address, LENGTH = image_size
    CODE (rx) : ORIGIN = annex_address, LENGTH = annex_size
}
