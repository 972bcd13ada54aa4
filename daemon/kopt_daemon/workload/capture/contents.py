"""Gives a captured launch's buffers, variables and textures their contents, or says why it cannot."""

from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Given
from kopt_daemon.core.plan import Buffer
from kopt_daemon.source.declarations.signature import Field
from kopt_daemon.source.launches.routes import UnplannedError
from kopt_daemon.workload.capture.image import MemoryImage
from kopt_daemon.workload.capture.layout import SharedBuffer
from kopt_daemon.workload.capture.matching import KernelMatch
from kopt_daemon.workload.capture.store import CapturedTexture

_TEXTURE_ALIGNMENT = 512
_TEXELS = {0x01: "u8", 0x02: "u16", 0x03: "u32", 0x08: "i8", 0x09: "i16", 0x0A: "i32", 0x10: "f16", 0x20: "f32"}
"""By `CUarray_format`."""


def word_for(alignment: int) -> Element:
    return Element.U8 if alignment % 4 else Element.U32


def _holding(buffer: Buffer, given: Given) -> Buffer:
    """Only some cases take captured floats: real ones are often constant or symmetric, which would hide a mistake."""
    return buffer.model_copy(update={"captured": (given,)} if buffer.element.is_float else {"given": given})


class CapturedContents:
    def __init__(self, match: KernelMatch, image: MemoryImage) -> None:
        self._match, self._image = match, image
        self._cause, self._fix = "it is larger than the capture's limit", "Capture again with --max-buffer or --kernel"
        if match.stored.is_dry:
            self._cause, self._fix = "an earlier kernel computes it", "A real run would show it"
        elif match.launch.in_graph:
            self._cause, self._fix = "it was launched in a CUDA graph", "Capture again"

    def lacking(self, name: str, what: str = "contents of") -> UnplannedError:
        return self.unknown(f"The capture lacks the {what} `{name}`, since {self._cause}.")

    def unknown(self, cause: str) -> UnplannedError:
        if self._match.stored.is_dry:
            return UnplannedError(cause).advise_capture()
        return UnplannedError(f"{cause} {self._fix}.")

    def variable(self, field: Field) -> Buffer:
        variable, name = self._match.variables[field.name], field.name.rpartition("::")[2]
        if variable.size != field.own_size:
            raise UnplannedError(f"The variable `{name}` has changed its size since the capture. Capture again.")
        alignment = 8 if field.levels else field.alignment
        element, path = (None if field.levels else field.element) or word_for(alignment), self._match.path_of(variable)
        extent = str(variable.size // element.size)
        buffer = Buffer(name=name, element=element, extent=extent, alignment=alignment, symbol=field.name)
        if path is None:
            if not element.is_float:
                raise self.lacking(name)
            return buffer
        if field.lanes == 1 or field.integer_lanes:  # A setting, whose other values need not be valid.
            return buffer.model_copy(update={"given": Given(path=path)})
        return _holding(buffer, Given(path=path, steers=not element.is_float))

    def texture(self, name: str, captured: CapturedTexture) -> Buffer:
        element, path = Element(_TEXELS[captured.layout.format]), self._match.path_of(captured)
        layout = captured.layout.model_copy(update={"sampling": None}) if captured.is_surface else captured.layout
        extent = str(captured.size // element.size)
        buffer = Buffer(name=name, element=element, extent=extent, alignment=_TEXTURE_ALIGNMENT, texture=layout)
        if captured.is_surface and "suld." not in self._match.binary.ptx:
            return buffer
        may_index = not element.is_float and element.size > 1
        if path is None and may_index:
            raise self.lacking(name)
        return _holding(buffer, Given(path=path, known=captured.size, steers=may_index)) if path else buffer

    def buffer(self, shared: SharedBuffer) -> tuple[Buffer, str]:
        """With a note for the user, if there is anything to say.

        An output keeps no contents: it may hold an earlier launch's result, and then the kernel would seem idle.
        """
        areas, name, size, note = shared.areas, shared.name, shared.size, ""
        alignment = max(each.alignment for each in areas)
        places = [bound for span, offset in shared.segments for bound in (offset, span.size)]
        element = shared.element or word_for(
            min(each & -each for each in (*(a.alignment for a in areas), *places) if each)
        )
        lead = shared.offset_of(first) if (first := areas[0].pointer) else 0
        steers, given = any(each.steers for each in areas), None
        is_whole_needed = steers and not element.is_float and not all(each.is_traced for each in areas)
        if any(each.is_read for each in areas):
            saved = self._image.file(shared.segments)
            known = saved.size // element.size * element.size if saved else 0
            touched = max(shared.offset_of(each.touched) if each.pointer else size for each in areas)
            if not (saved and known):
                if steers and not element.is_float:
                    raise self.lacking(name, "indices in")
                note = f"kopt generates `{name}`, since {self._cause}."
            elif known >= size or (known >= touched and not (element.is_float or is_whole_needed)):
                size, given = min(size, known), Given(path=saved.path, steers=steers or shared.element is None)
            else:
                given = Given(path=saved.path, known=known, steers=steers or shared.element is None)
                repeated = "that" if element.is_float else "its last value"
                note = f"The capture has only the start of `{name}`, so kopt repeats {repeated}. {self._fix}."
                if not (steers or element.is_float or shared.element is None):
                    given, note = None, f"kopt generates `{name}`, since {self._cause}."
        if shared.element is None and first is None and not note:
            note = f"kopt cannot tell the types in `{name}`, so it keeps the captured bytes and compares them exactly."
        buffer = Buffer(
            name=name,
            element=element,
            extent=str(max(-(-size // element.size), 1)),
            alignment=alignment,
            lead=str(lead // element.size),
            holds_pointers=any(each.holds_pointers for each in areas),
        )
        return _holding(buffer, given) if given else buffer, note
