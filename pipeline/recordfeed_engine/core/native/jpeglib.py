"""The C structures of libjpeg's jpeglib.h, from which kernels take the offsets of fields."""

import ctypes

_INT, _POINTER = ctypes.c_int, ctypes.c_void_p
MOST_BLOCKS_PER_MCU = 10  # an MCU is the blocks of 8 by 8 that cover one patch, in all colours


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class ErrorManager(ctypes.Structure):
    """jpeg_error_mgr."""

    _fields_ = [
        *_fields(_POINTER, "error_exit emit_message output_message format_message reset"),
        ("msg_code", _INT),
        ("msg_parm", ctypes.c_char * 80),
        ("trace_level", _INT),
        ("num_warnings", ctypes.c_long),
        ("message_table", ctypes.POINTER(ctypes.c_char_p)),
        ("last_message", _INT),
        ("addon_message_table", _POINTER),
        *_fields(_INT, "first_addon_message last_addon_message"),
    ]


class Component(ctypes.Structure):
    """The start of jpeg_component_info."""

    _fields_ = _fields(_INT, "id index h_samp_factor v_samp_factor quant_tbl dc_tbl_no ac_tbl_no")


class Decompressor(ctypes.Structure):
    """jpeg_decompress_struct in version 6.2 of the interface, which Pillow's wheels carry.

    Version 8 is the same as far as `comp_info`, and `rest` leaves room for its other fields.
    """

    _fields_ = [
        *_fields(_POINTER, "err mem progress client_data"),
        *_fields(_INT, "is_decompressor global_state"),
        ("src", _POINTER),
        *_fields(_INT, "image_width image_height num_components jpeg_color_space"),
        *_fields(_INT, "out_color_space scale_num scale_denom"),
        ("output_gamma", ctypes.c_double),
        ("output_options", _INT * 12),
        *_fields(_INT, "output_width output_height"),
        ("output_colours", _INT * 4),
        ("colormap", _POINTER),
        ("progress_counters", _INT * 5),
        ("coef_bits", _POINTER),
        *_fields(_POINTER * 4, "quant_tbl_ptrs dc_huff_tbl_ptrs ac_huff_tbl_ptrs"),
        ("data_precision", _INT),
        ("comp_info", _POINTER),
        *_fields(_INT, "progressive_mode arith_code"),
        ("arith_tables", ctypes.c_char * 48),
        ("restart_interval", _INT),
        ("jfif_and_adobe_markers", _INT * 6),
        ("marker_list", _POINTER),
        *_fields(_INT, "max_h_samp_factor max_v_samp_factor min_DCT_scaled_size total_iMCU_rows"),
        ("sample_range_limit", _POINTER),
        ("comps_in_scan", _INT),
        ("cur_comp_info", _POINTER * 4),
        *_fields(_INT, "MCUs_per_row MCU_rows_in_scan blocks_in_MCU"),
        ("MCU_membership", _INT * MOST_BLOCKS_PER_MCU),
        *_fields(_INT, "Ss Se Ah Al unread_marker"),
        *_fields(_POINTER, "master main coef post inputctl marker entropy"),
        *_fields(_POINTER, "idct upsample cconvert cquantize"),
        ("rest", ctypes.c_char * 392),
    ]


def offsets(structure: type[ctypes.Structure], names: str) -> list[int]:
    return [getattr(structure, name).offset for name in names.split()]
