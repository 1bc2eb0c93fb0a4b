/* This comes before image.ld, and has the code follow the vector table. */
MEMORY { FLASH (rx) : ORIGIN = image_address, LENGTH = image_size }
REGION_ALIAS("CODE", FLASH);
